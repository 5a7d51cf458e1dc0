# make install    the libraries, the header, kvpager.pc, both programs, man pages and a systemd unit;
#                 also the CUDA plug-in, after "make cuda". Honours PREFIX and DESTDIR.
# make uninstall  removes them again

PREFIX ?= /usr/local
BINDIR ?= $(PREFIX)/bin
LIBDIR ?= $(PREFIX)/lib
INCLUDEDIR ?= $(PREFIX)/include
MANDIR ?= $(PREFIX)/share/man
DOCDIR ?= $(PREFIX)/share/doc/kvpager
ADAPTERDIR ?= $(PREFIX)/share/kvpager/llama
UNITDIR ?= $(PREFIX)/lib/systemd/system
INSTALL ?= install

MAN_PAGES := $(notdir $(wildcard man/*.[1-8]))
DOC_FILES := LICENSE deploy/kvpagerd.ini deploy/kubernetes.yaml $(wildcard examples/*.c)
# Source, since it has to be compiled against a program's own llama.h.
ADAPTER_FILES := $(wildcard engines/llama/*.[ch])
man_folder = $(MANDIR)/man$(subst .,,$(suffix $(1)))
# pkg-config splits at blanks that are not escaped.
empty :=
escaped = $(subst $(empty) ,\ ,$(1))
under_prefix = $(subst $(call escaped,$(PREFIX))/,$${prefix}/,$(call escaped,$(1)))

.PHONY: install uninstall

install: all
	$(INSTALL) -D -t "$(DESTDIR)$(BINDIR)" $(BUILD)/bin/kvpager $(BUILD)/bin/kvpagerd
	$(INSTALL) -D -m 644 -t "$(DESTDIR)$(LIBDIR)" $(BUILD)/lib/libkvpager.a $(wildcard $(PLUGIN))
	$(INSTALL) -m 644 $(BUILD)/lib/libkvpager.so "$(DESTDIR)$(LIBDIR)/libkvpager.so.$(VERSION)"
	ln -sf libkvpager.so.$(VERSION) "$(DESTDIR)$(LIBDIR)/$(SONAME)"
	ln -sf $(SONAME) "$(DESTDIR)$(LIBDIR)/libkvpager.so"
	$(INSTALL) -D -m 644 -t "$(DESTDIR)$(INCLUDEDIR)" pager/kvpager.h
	$(INSTALL) -D -m 644 -t "$(DESTDIR)$(DOCDIR)" $(DOC_FILES)
	$(INSTALL) -D -m 644 -t "$(DESTDIR)$(ADAPTERDIR)" $(ADAPTER_FILES)
	$(foreach page,$(MAN_PAGES), \
		$(INSTALL) -D -m 644 -t "$(DESTDIR)$(call man_folder,$(page))" man/$(page) &&) true
	printf '%s\n' 'prefix=$(call escaped,$(PREFIX))' 'libdir=$(call under_prefix,$(LIBDIR))' \
		'includedir=$(call under_prefix,$(INCLUDEDIR))' '' 'Name: kvpager' \
		'Description: Paged virtual memory for the KV cache of language models' \
		'Version: $(VERSION)' 'Cflags: -I$${includedir}' 'Libs: -L$${libdir} -lkvpager' \
		'Libs.private: $(LIBS) -pthread' | \
		$(INSTALL) -D -m 644 /dev/stdin "$(DESTDIR)$(LIBDIR)/pkgconfig/kvpager.pc"
	sed 's|^ExecStart=[^ ]*|ExecStart="$(BINDIR)/kvpagerd"|' deploy/kvpagerd.service | \
		$(INSTALL) -D -m 644 /dev/stdin "$(DESTDIR)$(UNITDIR)/kvpagerd.service"
	$(if $(DESTDIR),,[ "$$(id -u)" != 0 ] || ldconfig)

uninstall:
	rm -f $(foreach file,kvpager kvpagerd,"$(DESTDIR)$(BINDIR)/$(file)") \
		$(foreach file,libkvpager.a libkvpager.so $(SONAME) libkvpager.so.$(VERSION) \
			$(notdir $(PLUGIN)) pkgconfig/kvpager.pc,"$(DESTDIR)$(LIBDIR)/$(file)") \
		$(foreach file,$(notdir $(DOC_FILES)),"$(DESTDIR)$(DOCDIR)/$(file)") \
		$(foreach file,$(notdir $(ADAPTER_FILES)),"$(DESTDIR)$(ADAPTERDIR)/$(file)") \
		$(foreach page,$(MAN_PAGES),"$(DESTDIR)$(call man_folder,$(page))/$(page)") \
		"$(DESTDIR)$(INCLUDEDIR)/kvpager.h" "$(DESTDIR)$(UNITDIR)/kvpagerd.service"
