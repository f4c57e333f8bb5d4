#include "src/stream/window.h"

#include <string.h>

struct window window_of(const struct planned_file *file, uint64_t index)
{
    return (struct window){ file, index * WINDOW_BYTES,
                            MIN((index + 1) * WINDOW_BYTES, file->size) };
}

static const struct piece *first_piece(struct window window)
{
    size_t low = 0, high = window.file->piece_count;

    while (high - low > 1) {
        size_t middle = (low + high) / 2;
        *(window.file->pieces[middle].offset <= window.begin ? &low : &high) = middle;
    }
    return &window.file->pieces[low];
}

bool next_overlap(struct window window, struct overlap *overlap)
{
    const struct piece *piece = overlap->piece ? overlap->piece + 1 : first_piece(window);
    const struct piece *end = window.file->pieces + window.file->piece_count;

    while (piece < end && !piece->size)
        piece++;
    if (piece == end || piece->offset >= window.end)
        return false;
    overlap->piece = piece;
    overlap->from = MAX(window.begin, piece->offset) - piece->offset;
    overlap->to = MIN(window.end - piece->offset, piece->size);
    return true;
}

struct tensor_span source_span(struct overlap overlap)
{
    const struct piece *piece = overlap.piece;
    uint64_t base = piece->first_row * piece->tensor->cols, width = dtype_bytes(piece->dtype);

    if (piece->recipe != RECIPE_QUANTIZE)
        return (struct tensor_span){ piece->tensor, base + overlap.from / width,
                                     base + overlap.to / width };
    uint64_t first = overlap.from / code_row_bytes(piece);
    return span_of_rows(piece->tensor, piece->first_row + first,
                        divide_up(overlap.to, code_row_bytes(piece)) - first);
}

void put_bytes(struct overlap overlap, uint64_t offset, const void *bytes, size_t size)
{
    uint64_t from = MAX(offset, overlap.from), to = MIN(offset + size, overlap.to);
    memcpy(overlap.out + (from - overlap.from), (const uint8_t *)bytes + (from - offset),
           to - from);
}

void window_advise(struct window window, int advice)
{
    for (struct overlap overlap = { 0 }; next_overlap(window, &overlap);) {
        enum recipe recipe = overlap.piece->recipe;
        if (recipe != RECIPE_COPY && recipe != RECIPE_CAST && recipe != RECIPE_QUANTIZE)
            continue;
        struct tensor_span span = source_span(overlap);
        const struct stored_tensor *scale = span.tensor->scale;
        input_advise(span.tensor->data->file, element_offset(span.tensor, span.next),
                     element_offset(span.tensor, span.end), advice);
        if (scale && overlap.from == 0 && overlap.piece->first_row == 0)
            input_advise(scale->file, scale->offset, scale->offset + scale->size, advice);
    }
}
