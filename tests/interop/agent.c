// Runs in the guest, and makes verbs calls for the test. It has one QP and one memory region.
// It also runs other programs, and relays their TCP connection to the guest's loopback address.
//
// A command is a line on the serial port: a name, then decimal numbers. The answer is a line that
// starts with "ok". Any failure prints its cause and ends the guest.

#include <arpa/inet.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/utsname.h>
#include <termios.h>
#include <unistd.h>

enum { PORT = 1, MEMORY_BYTES = 1 << 18, QUEUE_DEPTH = 64, ENDLESS = 7, GIDS = 4, NAP_US = 2000 };
enum { MESSAGE_BYTES = 256 };

static struct ibv_context *device;
static struct ibv_pd *domain;
static struct ibv_cq *completions;
static struct ibv_mr *region;
static struct ibv_qp *qp;
static uint8_t memory[MEMORY_BYTES];
static FILE *program;
static int listener = -1, connection = -1;

#define REQUIRE(condition)                                                                         \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            printf("failed: %s: %s\n", #condition, strerror(errno));                               \
            tcdrain(STDOUT_FILENO);                                                                \
            exit(1);                                                                               \
        }                                                                                          \
    } while (0)

static uint64_t number(void) {
    unsigned long value;
    REQUIRE(scanf("%lu", &value) == 1);
    return value;
}

// Reads an offset and a length.
static struct ibv_sge buffer(void) {
    uint64_t offset = number(), length = number();
    REQUIRE(offset + length <= MEMORY_BYTES);
    return (struct ibv_sge){(uintptr_t)memory + offset, length, region->lkey};
}

// The kernel adds the GID of an IPv4 address some time after the address itself.
static int ipv4_gid_index(void) {
    for (;; usleep(NAP_US)) {
        for (int index = 0; index < GIDS; index++) {
            union ibv_gid gid;
            if (!ibv_query_gid(device, PORT, index, &gid) && IN6_IS_ADDR_V4MAPPED(&gid))
                return index;
        }
    }
}

// Starts afresh. Answers the QP's number, and the region's address and key.
static void open_qp(void) {
    if (qp)
        REQUIRE(!ibv_destroy_qp(qp) && !ibv_destroy_cq(completions));
    REQUIRE(!system("ip neigh flush dev eth0"));
    memset(memory, 0, sizeof memory);
    REQUIRE((completions = ibv_create_cq(device, 2 * QUEUE_DEPTH, NULL, NULL, 0)));
    struct ibv_qp_init_attr wanted = {
        .send_cq = completions,
        .recv_cq = completions,
        .cap = {QUEUE_DEPTH, QUEUE_DEPTH, 1, 1, 0},
        .qp_type = IBV_QPT_RC,
        .sq_sig_all = 1,
    };
    REQUIRE((qp = ibv_create_qp(domain, &wanted)));
    struct ibv_qp_attr init = {
        .qp_state = IBV_QPS_INIT, .port_num = PORT, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE};
    int mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    REQUIRE(!ibv_modify_qp(qp, &init, mask));
    printf("ok %u %lu %u\n", qp->qp_num, (uintptr_t)memory, region->rkey);
}

// Takes the peer's IPv4 address and QP number, the two PSNs, the MTU code and the RNR timer code.
static void connect_qp(void) {
    struct ibv_qp_attr to = {.qp_state = IBV_QPS_RTR, .retry_cnt = ENDLESS, .rnr_retry = ENDLESS};
    to.ah_attr = (struct ibv_ah_attr){.is_global = 1, .port_num = PORT, .grh.hop_limit = 64};
    to.ah_attr.grh.sgid_index = ipv4_gid_index();
    uint32_t peer[4] = {0, 0, htonl(0xffff), htonl(number())};
    memcpy(&to.ah_attr.grh.dgid, peer, sizeof peer);
    to.dest_qp_num = number();
    to.sq_psn = number();
    to.rq_psn = number();
    to.path_mtu = number();
    to.min_rnr_timer = number();
    to.max_rd_atomic = 1; // or a READ would never leave
    to.timeout = 0; // no ACK timer, as the simulator may take any time

    // This step sends the ARP request, and gives up after a second.
    int mask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
               IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    while ((errno = ibv_modify_qp(qp, &to, mask)))
        REQUIRE(errno == ETIMEDOUT);
    to.qp_state = IBV_QPS_RTS;
    mask = IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
           IBV_QP_MAX_QP_RD_ATOMIC;
    REQUIRE(!ibv_modify_qp(qp, &to, mask));
    puts("ok");
}

// Takes an id and a buffer.
static void post_receive(void) {
    struct ibv_recv_wr request = {.wr_id = number(), .num_sge = 1}, *refused;
    struct ibv_sge target = buffer();
    request.sg_list = &target;
    REQUIRE(!ibv_post_recv(qp, &request, &refused));
    puts("ok");
}

// Takes an id, a buffer, an opcode, the remote address and key, and the immediate.
static void post_send(void) {
    struct ibv_send_wr request = {.wr_id = number()}, *refused;
    struct ibv_sge source = buffer();
    request.sg_list = &source;
    request.num_sge = source.length > 0;
    request.opcode = number();
    request.wr.rdma.remote_addr = number();
    request.wr.rdma.rkey = number();
    request.imm_data = htonl(number());
    REQUIRE(!ibv_post_send(qp, &request, &refused));
    puts("ok");
}

// Waits for a completion. Answers its id, status and length, and its immediate if it has one.
static void poll_one(void) {
    struct ibv_wc done;
    int found;
    while (!(found = ibv_poll_cq(completions, 1, &done)))
        usleep(NAP_US);
    REQUIRE(found == 1);
    printf("ok %lu %d %u", done.wr_id, done.status, done.byte_len);
    int received = done.status == IBV_WC_SUCCESS && done.opcode & IBV_WC_RECV;
    if (received && done.wc_flags & IBV_WC_WITH_IMM)
        printf(" %u", ntohl(done.imm_data));
    puts("");
}

// Takes a buffer and a seed. The bytes are the top ones of a 32-bit congruential generator.
static void fill(void) {
    struct ibv_sge target = buffer();
    uint32_t state = number();
    for (uint32_t n = 0; n < target.length; n++)
        ((uint8_t *)target.addr)[n] = (state = state * 1664525 + 1013904223) >> 24;
    puts("ok");
}

// Takes a buffer, and answers its bytes in hexadecimal.
static void dump(void) {
    struct ibv_sge source = buffer();
    printf("ok ");
    for (uint32_t n = 0; n < source.length; n++)
        printf("%02x", ((uint8_t *)source.addr)[n]);
    puts("");
}

// Takes the rest of the line, and starts it in a shell.
static void start(void) {
    char line[512] = "exec 2>&1 </dev/null;";
    REQUIRE(fgets(line + strlen(line), sizeof line - strlen(line), stdin));
    REQUIRE((program = popen(line, "r")));
    puts("ok");
}

// Waits for that program. Answers what it printed, in hexadecimal after an x, and its wait status.
static void finish(void) {
    printf("ok x");
    for (int byte; (byte = getc(program)) != EOF;)
        printf("%02x", byte);
    printf(" %d\n", pclose(program));
}

static int new_socket(void) {
    int made = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    REQUIRE(made >= 0);
    return made;
}

// Reads a port.
static struct sockaddr_in loopback(void) {
    return (struct sockaddr_in){AF_INET, htons(number()), {htonl(INADDR_LOOPBACK)}, {0}};
}

// Takes a port, and listens there. The next `hear` accepts a connection.
static void listen_on(void) {
    struct sockaddr_in address = loopback();
    listener = new_socket();
    REQUIRE(!setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)));
    REQUIRE(!bind(listener, (struct sockaddr *)&address, sizeof address) && !listen(listener, 1));
    puts("ok");
}

// Takes a port, and connects to it as soon as a program listens there.
static void dial(void) {
    struct sockaddr_in address = loopback();
    while (connect(connection = new_socket(), (struct sockaddr *)&address, sizeof address)) {
        REQUIRE(errno == ECONNREFUSED && !close(connection));
        usleep(NAP_US);
    }
    puts("ok");
}

// Takes a count and that many bytes. They go in one piece, as perftest reads each message just once.
static void tell(void) {
    uint8_t message[MESSAGE_BYTES];
    ssize_t length = number();
    REQUIRE(length <= MESSAGE_BYTES);
    for (ssize_t n = 0; n < length; n++)
        message[n] = number();
    REQUIRE(send(connection, message, length, MSG_NOSIGNAL) == length);
    puts("ok");
}

// Takes a count, and answers up to that many bytes, in hexadecimal after an x.
static void hear(void) {
    if (listener >= 0) {
        REQUIRE((connection = accept(listener, NULL, NULL)) >= 0 && !close(listener));
        listener = -1;
    }
    uint8_t message[MESSAGE_BYTES];
    size_t most = number();
    REQUIRE(most <= MESSAGE_BYTES);
    ssize_t length = recv(connection, message, most, 0);
    printf("ok x");
    for (ssize_t n = 0; n < length; n++)
        printf("%02x", message[n]);
    puts("");
}

static const struct {
    const char *name;
    void (*run)(void);
} COMMANDS[] = {
    {"open", open_qp},  {"connect", connect_qp}, {"receive", post_receive}, {"send", post_send},
    {"poll", poll_one}, {"fill", fill},          {"dump", dump},            {"start", start},
    {"finish", finish}, {"listen", listen_on},   {"dial", dial},            {"tell", tell},
    {"hear", hear},     {NULL, NULL},
};

int main(void) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    struct ibv_device **devices = ibv_get_device_list(NULL);
    REQUIRE(devices && devices[0] && (device = ibv_open_device(devices[0])));
    REQUIRE((domain = ibv_alloc_pd(device)));
    int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
    REQUIRE((region = ibv_reg_mr(domain, memory, sizeof memory, access)));
    struct utsname kernel;
    REQUIRE(!uname(&kernel));
    printf("\nok %s\n", kernel.release);

    for (char name[16]; scanf("%15s", name) == 1;) {
        int index = 0;
        while (COMMANDS[index].name && strcmp(COMMANDS[index].name, name))
            index++;
        REQUIRE(COMMANDS[index].run);
        COMMANDS[index].run();
    }
}
