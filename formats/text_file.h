/* Reads text a byte at a time from memory, or from a plain, zstd or gzip file, without BOM and with
 * LF for CRLF. */
#pragma once

#include "base/text.h"

struct text_file {
    const char *path; /* not owned */
    size_t line;      /* of the next byte, from 1 */
    struct error *err;
    bool has_failed;
    struct span ahead; /* fetched, and not yet taken */
    struct text_source *source;
};

/* Close the file even after a failure. */
int text_file_open(struct text_file *file, const char *path, struct error *err);
void text_file_open_memory(struct text_file *file, const char *name, struct span text,
                           struct error *err);
void text_file_close(struct text_file *file);

/* Whether the name ends in `suffix`, in either case, with or without a further ".zst" or ".gz". */
bool text_file_is(const struct text_file *file, const char *suffix);

/* Both yield the next byte; or EOF, at the end and after a failure. */
int text_file_peek(struct text_file *file);
int text_file_take(struct text_file *file);

/* Takes white space, and peeks at what follows. */
int text_file_skip_blanks(struct text_file *file);

/* Fails if reading has, or unless `text`, which was taken from `line` on, is UTF-8 without NUL. */
int text_file_check(const struct text_file *file, struct span text, size_t line);
