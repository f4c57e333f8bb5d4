#include "src/calibrate/resume_point.h"

#include <fcntl.h>
#include <unistd.h>
#include <xxhash.h>

#include "formats/run_folder.h"

/* "requant" and a version. Raise that when the layout, or what a layer leaves behind, changes. */
#define MAGIC_AND_VERSION 0x02746e6175716572u

/* As it lies in memory. The states follow, as F32. */
struct header {
    uint64_t magic, model_hash, text_hash;
    struct resume_point point;
    uint64_t checksum;
};

/* A sum over tokens, so that the size of the buffer does not matter. */
static uint64_t checksum_of(struct matrix part, size_t first)
{
    uint64_t sum = 0;

    for (size_t row = 0; row < part.rows; row++)
        sum += XXH3_64bits_withSeed(row_of(part, row), part.cols * sizeof(float), first + row);
    return sum;
}

static uint64_t offset_of(const struct states *states, size_t token)
{
    return sizeof(struct header) + token * states->width * sizeof(float);
}

static int write_file(int fd, const char *path, struct header header, const struct states *states,
                      struct matrix buffer, struct error *err)
{
    for (size_t first = 0; first < states->tokens; first += buffer.rows) {
        struct matrix part = rows_of(buffer, 0, MIN(states->tokens - first, buffer.rows));
        if (states_load(states, first, part, err))
            return -1;
        header.checksum += checksum_of(part, first);
        if (write_at(fd, offset_of(states, first), part.values,
                     part.rows * part.cols * sizeof(float)))
            return fail_errno(err, "%s: cannot write", path);
    }
    if (write_at(fd, 0, &header, sizeof header) || sync_and_evict(fd))
        return fail_errno(err, "%s: cannot write", path);
    return 0;
}

int resume_point_save(const char *path, const struct provenance *provenance,
                      struct resume_point point, const struct states *states, struct matrix buffer,
                      struct error *err)
{
    struct header header = { MAGIC_AND_VERSION, provenance->model_hash, provenance->text_hash,
                             point, XXH3_64bits(&point, sizeof point) };
    struct arena arena = { 0 };
    const char *temporary = arena_printf(&arena, "%s" PARTIAL_SUFFIX, path);
    int fd = open(temporary, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0666);
    int status = fd < 0 ? fail_errno(err, "%s: cannot write", path)
                        : write_file(fd, path, header, states, buffer, err);

    if (fd >= 0 && close(fd) && !status)
        status = fail_errno(err, "%s: cannot write", path);
    if (status || (status = rename_durably(temporary, path, err)))
        unlink(temporary);
    arena_free(&arena);
    return status;
}

static bool read_states(const struct input_file *file, const struct header *header,
                        struct states *states, struct matrix buffer)
{
    uint64_t checksum = XXH3_64bits(&header->point, sizeof header->point);
    struct error ignored = { 0 };

    for (size_t first = 0; first < states->tokens; first += buffer.rows) {
        struct matrix part = rows_of(buffer, 0, MIN(states->tokens - first, buffer.rows));
        if (input_read(file, offset_of(states, first), part.values,
                       part.rows * part.cols * sizeof(float), &ignored) ||
            states_store(states, first, part, &ignored))
            return false;
        checksum += checksum_of(part, first);
    }
    return checksum == header->checksum;
}

/* Close the file even after a failure. */
static bool read_header(struct input_file *file, const char *path, struct header *header)
{
    struct error ignored = { 0 };

    return !input_open(file, path, &ignored) &&
           !input_read(file, 0, header, sizeof *header, &ignored) &&
           header->magic == MAGIC_AND_VERSION;
}

struct resume_point resume_point_load(const char *path, const struct provenance *provenance,
                                      struct states *states, struct matrix buffer)
{
    struct input_file file;
    struct header header;
    bool is_sound =
        read_header(&file, path, &header) && header.model_hash == provenance->model_hash &&
        header.text_hash == provenance->text_hash && read_states(&file, &header, states, buffer);

    input_close(&file);
    return is_sound ? header.point : (struct resume_point){ 0 };
}

int resume_point_check_origin(const char *path, const struct provenance *provenance,
                              struct error *err)
{
    struct input_file file;
    struct header header;
    bool is_there = read_header(&file, path, &header);

    input_close(&file);
    if (!is_there ||
        (header.model_hash == provenance->model_hash && header.text_hash == provenance->text_hash))
        return 0;
    return refuse(err,
                  "%s: holds an unfinished calibration with %s; choose another name, or delete "
                  "this file to start again",
                  path,
                  header.model_hash == provenance->model_hash ? "other text, --samples or --seq-len"
                                                              : "another model");
}
