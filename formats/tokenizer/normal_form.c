#include "formats/tokenizer/normal_form.h"

#include <stdlib.h>

enum { LONGEST_DECOMPOSITION = 18, POINT_BITS = 21, CLASS_SHIFT = 56 };

static uint64_t class_of(int32_t point)
{
    return (uint8_t)utf8proc_get_property(point)->combining_class;
}

static int by_key(const void *left, const void *right)
{
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

/* A key is a mark's class, then its place, then the mark. */
static void sort_marks(int32_t *marks, size_t count)
{
    uint64_t *keys = allocate(count, sizeof *keys);

    for (size_t i = 0; i < count; i++)
        keys[i] = class_of(marks[i]) << CLASS_SHIFT | (uint64_t)i << POINT_BITS | marks[i];
    qsort(keys, count, sizeof *keys, by_key);
    for (size_t i = 0; i < count; i++)
        marks[i] = (int32_t)(keys[i] % (1 << POINT_BITS));
    free(keys);
}

static void order_canonically(int32_t *points, size_t count)
{
    for (size_t first = 0, end; first < count; first = end + 1) {
        for (end = first; end < count && class_of(points[end]);)
            end++;
        if (end - first > 1)
            sort_marks(points + first, end - first);
    }
}

void append_in_form(struct buffer *out, struct span text, utf8proc_option_t form)
{
    ARRAY(int32_t) points = { 0 };

    for (size_t at = 0; at < text.size; at = utf8_next(text, at)) {
        int32_t parts[LONGEST_DECOMPOSITION];
        ssize_t count =
            utf8proc_decompose_char(utf8_decode(text, at), parts, COUNT_OF(parts), form, NULL);
        for (ssize_t i = 0; i < MIN(count, LONGEST_DECOMPOSITION); i++)
            array_push(&points, parts[i]);
    }
    order_canonically(points.items, points.count);
    array_push(&points, 0); /* room for the NUL: the UTF-8 is written over the points */
    ssize_t size = utf8proc_reencode(points.items, (ssize_t)points.count - 1, form);
    buffer_append(out, (struct span){ (const char *)points.items, size });
    free(points.items);
}
