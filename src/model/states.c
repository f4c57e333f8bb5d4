#include "src/model/states.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/file.h"

int states_open(struct states *states, size_t tokens, size_t width, const char *spill_folder,
                struct error *err)
{
    *states = (struct states){ .tokens = tokens, .width = width };
    if (!spill_folder) {
        states->values = allocate_floats(tokens * width);
        return 0;
    }
    struct arena arena = { 0 };
    char *path = arena_printf(&arena, "%s/requant-states-XXXXXX", spill_folder);
    struct input_file *file = &states->file;

    states->checksums = allocate(tokens, SPILLED_BYTES_PER_TOKEN);
    *file = (struct input_file){ .path = spill_folder,
                                 .fd = mkostemp(path, O_CLOEXEC),
                                 .size = tokens * width * sizeof(float) };
    bool failed = file->fd < 0 || unlink(path) ||
                  (fallocate(file->fd, 0, 0, (off_t)file->size) && errno != EOPNOTSUPP);
    if (failed)
        error_add_errno(err, "%s: cannot keep %zu bytes of hidden states here", spill_folder,
                        (size_t)file->size);
    arena_free(&arena);
    return failed ? -1 : 0;
}

void states_close(struct states *states)
{
    free(states->values);
    free(states->checksums);
    input_close(&states->file);
    *states = (struct states){ 0 };
}

static uint64_t checksum_of(const struct states *states, struct matrix part, size_t row)
{
    return XXH3_64bits(row_of(part, row), states->width * sizeof(float));
}

int states_load(const struct states *states, size_t first, struct matrix out, struct error *err)
{
    size_t at = first * states->width, size = out.rows * states->width * sizeof(float);

    if (states->values) {
        if (out.values != states->values + at)
            memcpy(out.values, states->values + at, size);
        return 0;
    }
    if (input_read(&states->file, at * sizeof(float), out.values, size, err))
        return -1;
    for (size_t row = 0; row < out.rows; row++)
        if (checksum_of(states, out, row) != states->checksums[first + row])
            return fail(err,
                        "%s: hidden states that were kept here read back damaged; check the disk, "
                        "or raise --max-memory, then run the same command again",
                        states->file.path);
    return 0;
}

int states_store(struct states *states, size_t first, struct matrix in, struct error *err)
{
    size_t at = first * states->width, size = in.rows * states->width * sizeof(float);

    if (states->values) {
        memcpy(states->values + at, in.values, size);
        return 0;
    }
    for (size_t row = 0; row < in.rows; row++)
        states->checksums[first + row] = checksum_of(states, in, row);
    if (write_at(states->file.fd, at * sizeof(float), in.values, size))
        return fail_errno(err, "%s: cannot write hidden states", states->file.path);
    return 0;
}
