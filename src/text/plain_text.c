#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "src/text/sources.h"

/* Of what the samples need, not of the file. */
#define MAX_PLAIN_BYTES (64 * MIB)

static bool is_inside_character(int byte)
{
    return byte >= 0x80 && byte < 0xc0;
}

/* Reads on until `text` has `size` bytes, and then to the end of a character. */
static int read_more(struct text_file *file, struct buffer *text, size_t size)
{
    size_t begin = text->size, line = file->line;

    for (int byte; (byte = text_file_peek(file)) != EOF &&
                   text->size < size + (is_inside_character(byte) ? 3 : 0);)
        buffer_append_byte(text, (char)text_file_take(file));
    return text_file_check(file, span_between(buffer_span(text), begin, text->size), line);
}

static int encode_start(struct encoder *encoder, struct text_file *file, struct buffer *text,
                        size_t wanted)
{
    for (size_t size = encoder_first_try(wanted);; size *= 2) {
        if (read_more(file, text, MIN(size, MAX_PLAIN_BYTES)) ||
            encoder_run(encoder, buffer_span(text)))
            return -1;
        if (text_file_peek(file) == EOF || encoder_has_settled(encoder, wanted))
            return file->has_failed ? -1 : 0;
        if (size >= MAX_PLAIN_BYTES)
            return refuse(file->err,
                          "%s: %zu tokens need over the limit of %s of plain text; lower "
                          "--samples or --seq-len",
                          file->path, wanted, size_text(MAX_PLAIN_BYTES).text);
    }
}

int sample_plain_text(struct sampling *sampling, struct text_file *file)
{
    const id_list *ids = &sampling->encoder->ids;
    struct buffer text = { 0 };
    int status = encode_start(sampling->encoder, file, &text, sampling->count * sampling->length);
    bool is_blank = strspn(buffer_span(&text).bytes, " \t\r\n") == text.size;

    free(text.bytes);
    if (status || is_blank)
        return status;
    if (encoder_finish(sampling->encoder, true))
        return -1;
    size_t length = MIN(sampling->length, ids->count);
    for (size_t i = 0; length && i < MIN(sampling->count, ids->count / length); i++)
        samples_add(sampling->samples, ids->items + i * length, length);
    return 0;
}
