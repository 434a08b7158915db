/* A template: the sizes come from the chip's configuration. */
ENTRY(_start)

MEMORY {
    code (rx) : ORIGIN = 0, LENGTH = $ram_bytes
    data (rw) : ORIGIN = $data_base, LENGTH = $ram_bytes
}

SECTIONS {
    .text : { KEEP(*(.text.start)) *(.text .text.*) } > code
    .slots (NOLOAD) : { KEEP(*(.bss.slots)) } > data /* first: the host reads them there */
    .rodata : { *(.rodata .rodata.* .srodata .srodata.*) } > data
    .bss (NOLOAD) : { *(.bss .bss.* .sbss .sbss.*) } > data
    .data : { *(.data .data.* .sdata .sdata.*) } > data
    /DISCARD/ : { *(.eh_frame .eh_frame_hdr) }
}

_stack_top = ORIGIN(data) + LENGTH(data);
ASSERT(SIZEOF(.data) == 0, "a restart does not reload variables: set them in run()")
