"""A RoCEv2 NIC: the reliable-connection transport for SEND and WRITE. See docs/nic.md."""
