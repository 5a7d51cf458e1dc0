/* Gathers the kernels' __shared__ variables, by the tag that model.h gives them. */
SECTIONS
{
	.kvp_shared (NOLOAD) : ALIGN(128) {
		kvp_emu_shared_start = .;
		*(.bss.*B10kvp_shared*)
		. = ALIGN(128);
		kvp_emu_shared_end = .;
	}
}
INSERT BEFORE .bss;
