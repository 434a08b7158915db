"""Unpacks QEMU and a Linux guest from Debian's packages into the cache. It installs nothing."""

import functools
import os
import platform
import re
import shutil
import stat
import subprocess
import tempfile
from pathlib import Path

from sim.tools.cache import cached
from sim.tools.process import ToolError, announce, run_logged

_HERE = Path(__file__).parent
_WITH_DEPENDENCIES = ["qemu-system-x86", "busybox-static", "iproute2", "libibverbs-dev", "perftest"]
_KERNEL = "linux-image-amd64"
_LIBRARY_FOLDERS = ["lib/x86_64-linux-gnu", "usr/lib/x86_64-linux-gnu"]
_LOADER = "ld-linux-x86-64.so.2"

# In the order of loading. Those that a kernel has built in, or does not need, have no file.
_MODULES = [
    *("virtio_ring", "virtio", "virtio_pci_modern_dev", "virtio_pci_legacy_dev", "virtio_pci"),
    *("failover", "net_failover", "virtio_net", "crc32_generic"),
    *("ib_core", "ib_uverbs", "udp_tunnel", "ip6_udp_tunnel", "rdma_rxe"),
]


@functools.cache
def packages():
    """The folder into which the packages are unpacked."""
    release = _debian_release()
    return cached("debian", [release, _KERNEL, *_WITH_DEPENDENCIES, *_MODULES], _fetch) / "root"


def _debian_release():
    try:
        system = platform.freedesktop_os_release()
    except OSError:
        system = {}
    if (system.get("ID"), platform.machine()) != ("debian", "x86_64"):
        raise ToolError(
            "the Soft-RoCE test takes QEMU and Linux from Debian's packages, so it needs Debian 12 "
            f"on x86-64, not {system.get('PRETTY_NAME', platform.system())} on "
            f"{platform.machine()}; an unprivileged debian:12 container will do"
        )
    return system.get("VERSION_CODENAME", "")


def _fetch(folder):
    announce(f"unpacking QEMU and Linux from Debian into {folder}")
    log, root, state = folder / "fetch.log", folder / "root", folder / "apt"
    for name in ("lists", "archives"):
        (state / name / "partial").mkdir(parents=True)
    # State of its own lets apt run without root, and makes it think that nothing is installed.
    (state / "status").touch()
    (state / "no-hooks.conf").write_text(
        "#clear APT::Update::Post-Invoke;\n#clear APT::Update::Post-Invoke-Success;\n"
    )
    settings = {
        "Dir::State": state,
        "Dir::State::status": state / "status",
        "Dir::Cache": state,
        "Debug::NoLocking": 1,
        "Acquire::Retries": 3,
        "Acquire::Languages": "none",
    }
    options = [f"--config-file={state / 'no-hooks.conf'}"]
    options += [f"--option={name}={value}" for name, value in settings.items()]
    get = ["apt-get", *options, "--yes"]

    run_logged([*get, "update"], log=log)
    run_logged(
        [*get, "install", "--download-only", "--no-install-recommends", *_WITH_DEPENDENCIES],
        log=log,
    )
    # The kernel's package changes its name with each update, and needs none of its dependencies.
    depends = subprocess.check_output(["apt-cache", *options, "depends", _KERNEL], text=True)
    run_logged([*get, "download", re.search(r"linux-image-\d\S+", depends)[0]], log=log)
    (kernel,) = folder.glob("linux-image-*.deb")

    for package in (state / "archives").glob("*.deb"):
        run_logged(["dpkg-deb", "--extract", package, root], log=log)
    run_logged(["dpkg-deb", "--extract", kernel, state / "kernel"], log=log)
    next(state.glob("kernel/boot/vmlinuz-*")).rename(root / "vmlinuz")
    (root / "modules").mkdir()
    for index, name in enumerate(_MODULES):
        for module in state.glob(f"kernel/**/{name}.ko*"):
            module.rename(root / "modules" / f"{index:02}-{module.name}")
    kernel.unlink()
    shutil.rmtree(state)


def _with_own_libraries(*arguments):
    root = packages()
    folders = [root / name for name in _LIBRARY_FOLDERS]
    loader = next(folder / _LOADER for folder in folders if (folder / _LOADER).exists())
    return [loader, "--library-path", os.pathsep.join(map(str, folders)), *arguments]


def qemu_command():
    """The start of a command line that boots the guest."""
    root = packages()
    return [
        *_with_own_libraries(root / "usr/bin/qemu-system-x86_64"),
        *("-L", root / "usr/share/seabios", "-L", root / "usr/share/qemu"),
        *("-kernel", root / "vmlinuz", "-initrd", _initramfs()),
    ]


def qemu_environment():
    return os.environ | {"QEMU_MODULE_DIR": str(packages() / _LIBRARY_FOLDERS[1] / "qemu")}


def _initramfs():
    key = [str(packages()), *((_HERE / name).read_bytes() for name in ("agent.c", "init.sh"))]
    return cached("softroce", [*key, Path(__file__).read_bytes()], _build_initramfs) / "initramfs"


def _build_initramfs(folder):
    root = packages()
    if not shutil.which("cc"):
        raise ToolError("the Soft-RoCE test needs a C compiler: apt-get install gcc libc6-dev")
    libraries = root / _LIBRARY_FOLDERS[1]
    run_logged(
        [
            *("cc", "-O1", "-Wall", "-Wextra", "-idirafter", root / "usr/include"),
            *(_HERE / "agent.c", libraries / "libibverbs.so.1"),
            *("-Wl,--allow-shlib-undefined", "-o", "agent"),
        ],
        log=folder / "build.log",
    )
    programs = {
        "bin/agent": folder / "agent",
        "bin/ib_write_bw": root / "usr/bin/ib_write_bw",
        "bin/rdma": next(root.glob("**/*bin/rdma")),
        **{f"lib/{path.name}": path for path in libraries.glob("libibverbs/librxe-*.so")},
    }
    files = programs | {
        "init": _HERE / "init.sh",
        "bin/busybox": next(root.glob("**/bin/busybox")),
        "etc/libibverbs.d/rxe.driver": root / "etc/libibverbs.d/rxe.driver",
        f"lib64/{_LOADER}": _with_own_libraries()[0],
        **{f"modules/{path.name}": path for path in root.glob("modules/*")},
    }
    for program in programs.values():
        listing = subprocess.check_output(_with_own_libraries("--list", program), text=True)
        for name, path in re.findall(r"^\s*(lib\S+) => (.+) \(0x", listing, re.MULTILINE):
            files[f"lib/{name}"] = Path(path)
    _write_cpio(files, folder / "initramfs")


def _write_cpio(files, archive):
    with tempfile.TemporaryDirectory() as tree, archive.open("wb") as output:
        for name, source in files.items():
            copy = Path(tree, name)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, copy)
            copy.chmod(stat.S_IRWXU)
        names = sorted(str(path.relative_to(tree)) for path in Path(tree).rglob("*"))
        subprocess.run(
            [files["bin/busybox"], "cpio", "-o", "-H", "newc"],
            input="\n".join(names).encode(),
            cwd=tree,
            stdout=output,
            check=True,
        )
