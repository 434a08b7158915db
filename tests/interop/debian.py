"""Unpacks QEMU and a Linux guest from Debian's packages into the cache. It installs nothing."""

import functools
import os
import re
import shutil
import stat
import subprocess
import tempfile
from pathlib import Path

from sim.tools._debian import (
    LIBRARY_FOLDERS,
    LOADER,
    debian_release,
    private_apt,
    with_own_libraries,
)
from sim.tools.cache import cached
from sim.tools.process import ToolError, announce, run_logged

_HERE = Path(__file__).parent
_WITH_DEPENDENCIES = ["qemu-system-x86", "busybox-static", "iproute2", "libibverbs-dev", "perftest"]
_KERNEL = "linux-image-amd64"

# In the order of loading. Those that a kernel has built in, or does not need, have no file.
_MODULES = [
    *("virtio_ring", "virtio", "virtio_pci_modern_dev", "virtio_pci_legacy_dev", "virtio_pci"),
    *("failover", "net_failover", "virtio_net", "crc32_generic"),
    *("ib_core", "ib_uverbs", "udp_tunnel", "ip6_udp_tunnel", "rdma_rxe"),
]


@functools.cache
def packages():
    """The folder into which the packages are unpacked."""
    release = debian_release("the Soft-RoCE test takes QEMU and Linux from Debian's packages")
    return cached("debian", [release, _KERNEL, *_WITH_DEPENDENCIES, *_MODULES], _fetch) / "root"


def _fetch(folder):
    announce(f"unpacking QEMU and Linux from Debian into {folder}")
    root = folder / "root"
    with private_apt(folder) as apt:
        apt.unpack(_WITH_DEPENDENCIES, root)
        # The kernel's package changes its name with each update, and needs no other.
        apt.get("download", re.search(r"linux-image-\d\S+", apt.depends(_KERNEL))[0])
        (kernel,) = folder.glob("linux-image-*.deb")
        apt.extract(kernel, apt.state / "kernel")
        kernel.unlink()
        next(apt.state.glob("kernel/boot/vmlinuz-*")).rename(root / "vmlinuz")
        (root / "modules").mkdir()
        for index, name in enumerate(_MODULES):
            for module in apt.state.glob(f"kernel/**/{name}.ko*"):
                module.rename(root / "modules" / f"{index:02}-{module.name}")


def qemu_command():
    """The start of a command line that boots the guest."""
    root = packages()
    return [
        *with_own_libraries(root, root / "usr/bin/qemu-system-x86_64"),
        *("-L", root / "usr/share/seabios", "-L", root / "usr/share/qemu"),
        *("-kernel", root / "vmlinuz", "-initrd", _initramfs()),
    ]


def qemu_environment():
    return os.environ | {"QEMU_MODULE_DIR": str(packages() / LIBRARY_FOLDERS[1] / "qemu")}


def _initramfs():
    key = [str(packages()), *((_HERE / name).read_bytes() for name in ("agent.c", "init.sh"))]
    return cached("softroce", [*key, Path(__file__).read_bytes()], _build_initramfs) / "initramfs"


def _build_initramfs(folder):
    root = packages()
    if not shutil.which("cc"):
        raise ToolError("the Soft-RoCE test needs a C compiler: apt-get install gcc libc6-dev")
    libraries = root / LIBRARY_FOLDERS[1]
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
        f"lib64/{LOADER}": with_own_libraries(root)[0],
        **{f"modules/{path.name}": path for path in root.glob("modules/*")},
    }
    for program in programs.values():
        listing = subprocess.check_output(with_own_libraries(root, "--list", program), text=True)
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
