#include "formats/hub/staging.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/file.h"
#include "formats/download.h"
#include "formats/shards.h"

/* A peek fetches whole blocks. The first one is longer, so as to get all of a usual header. */
#define BLOCK_BYTES (16 * KIB)
#define FIRST_PEEK_BYTES (256 * KIB)

/* Smaller files than this stay until the end, unless they are shards. */
#define LARGE_BYTES (64 * MIB)

enum { DOWNLOADERS = 2, HASH_TRIES = 2 };

/* A file is POSTPONED if fetching it ahead failed. Its first reader tries again. */
enum file_state { ABSENT, COMING, WHOLE, POSTPONED, FAILED };

struct assumption {
    uint64_t offset;
    size_t size;
    uint64_t checksum;
};

struct staged_file {
    struct remote_file remote; /* first, so that one pointer serves as both */
    struct staging *staging;
    const struct hub_entry *entry;
    const char *hub_path, *title, *path, *peek_path;

    /* Under the staging's lock. */
    enum file_state state;
    bool is_known;    /* to this run, which has expected it or read it */
    size_t rank;      /* from 1, in the queue; 0 if it is not expected */
    unsigned readers; /* that wait for it or are reading it */
    int fd;
    struct error *err; /* if it failed */
    atomic_bool is_cancelled;
    ARRAY(struct assumption) assumptions;

    /* Peeks lie at their offsets in a sparse file. */
    _Atomic(atomic_bool *) has_block;
};

struct staging {
    struct hub_client *client;
    struct reporter *reporter;
    const char *folder;
    struct staged_file *files;
    size_t count;
    pthread_t threads[DOWNLOADERS];

    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct arena arena;
    bool is_peeking, keeps_all, is_closing;
};

static bool is_large(const struct staged_file *file)
{
    return is_shard_name(file->entry->path) || file->entry->size >= LARGE_BYTES;
}

static int read_local(int fd, const char *path, uint64_t offset, void *out, size_t size,
                      struct error *err)
{
    return input_read(&(struct input_file){ path, .fd = fd }, offset, out, size, err);
}

static int open_local(const char *path, struct error *err)
{
    int fd = open(path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);

    return fd < 0 ? fail_errno(err, "%s: cannot write", path) : fd;
}

/* ---- Peeking ---- */

static bool has_peeked(const struct staged_file *file, uint64_t begin, uint64_t end)
{
    atomic_bool *has_block = file->has_block;

    for (uint64_t block = begin / BLOCK_BYTES; block < divide_up(end, BLOCK_BYTES); block++)
        if (!has_block || !has_block[block])
            return false;
    return true;
}

static int fetch_blocks(struct staged_file *file, int fd, uint64_t begin, uint64_t end,
                        struct error *err)
{
    struct staging *staging = file->staging;
    uint64_t size = file->entry->size;

    while (has_peeked(file, begin, begin + 1))
        begin += BLOCK_BYTES - begin % BLOCK_BYTES;
    struct hub_transfer transfer = { file->hub_path,
                                     file->title,
                                     begin - begin % BLOCK_BYTES,
                                     MIN(round_up(end, begin ? BLOCK_BYTES : FIRST_PEEK_BYTES),
                                         size),
                                     fd,
                                     .fd_path = file->peek_path };

    if (hub_download(staging->client, transfer, err))
        return -1;
    pthread_mutex_lock(&staging->lock);
    if (!file->has_block)
        file->has_block = allocate(divide_up(size, BLOCK_BYTES), sizeof(atomic_bool));
    for (uint64_t at = transfer.begin; at < transfer.end; at += BLOCK_BYTES)
        file->has_block[at / BLOCK_BYTES] = true;
    pthread_mutex_unlock(&staging->lock);
    return 0;
}

static int peek(struct staged_file *file, uint64_t offset, void *out, size_t size,
                struct error *err)
{
    int fd = open_local(file->peek_path, err);

    if (fd < 0)
        return -1;
    bool failed = (!has_peeked(file, offset, offset + size) &&
                   fetch_blocks(file, fd, offset, offset + size, err)) ||
                  read_local(fd, file->peek_path, offset, out, size, err);

    close(fd);
    return failed ? -1 : 0;
}

/* ---- Downloading ---- */

static int check_bytes(const struct staged_file *file, int fd, struct assumption wanted,
                       struct error *err)
{
    uint8_t *found = allocate(wanted.size, 1);
    int status = read_local(fd, file->path, wanted.offset, found, wanted.size, err);
    bool is_same = XXH3_64bits(found, wanted.size) == wanted.checksum;

    free(found);
    if (status || is_same)
        return status;
    return refuse(err,
                  "%s: is not what the plan was made from, which was a few parts of it; run the "
                  "same command again, or download the model and give its folder",
                  file->title);
}

/* No hash covers a range, so what the job has seen of a file is checked against all of it. */
static int check_peeks(struct staged_file *file, int fd, struct error *err)
{
    uint8_t seen[BLOCK_BYTES];
    int status = 0;

    for (uint64_t at = 0; at < file->entry->size && !status; at += BLOCK_BYTES) {
        size_t size = MIN(file->entry->size - at, BLOCK_BYTES);
        if (has_peeked(file, at, at + size))
            status =
                peek(file, at, seen, size, err)
                    ? -1
                    : check_bytes(file, fd,
                                  (struct assumption){ at, size, XXH3_64bits(seen, size) }, err);
    }
    pthread_mutex_lock(&file->staging->lock);
    for (size_t i = 0; i < file->assumptions.count && !status; i++)
        status = check_bytes(file, fd, file->assumptions.items[i], err);
    pthread_mutex_unlock(&file->staging->lock);
    return status;
}

static int download(struct staged_file *file, int fd, struct error *err)
{
    struct staging *staging = file->staging;
    uint64_t size = file->entry->size;

    if (size >= LARGE_BYTES)
        report_note(staging->reporter, "downloading %s, %s", file->entry->path,
                    size_text(size).text);
    for (int i = 0; i < HASH_TRIES; i++) {
        uint64_t present = MIN((uint64_t)lseek(fd, 0, SEEK_END), size);
        struct hub_transfer rest = { file->hub_path, file->title,        present, size, fd,
                                     file->path,     &file->is_cancelled };

        if (hub_download(staging->client, rest, err))
            return -1;
        int has_hash = hub_has_hash(fd, file->entry);

        if (has_hash > 0)
            return check_peeks(file, fd, err);
        if (has_hash < 0 || ftruncate(fd, 0))
            return fail_errno(err, "%s", file->path);
    }
    return fail(err,
                "%s: does not have the hash that the hub gives for it, after two downloads; try "
                "another mirror in HF_ENDPOINT",
                file->title);
}

/* With the lock, as for all that follows. */
static void release_if_unwanted(struct staged_file *file)
{
    const struct staging *staging = file->staging;

    if (!file->is_known || file->rank || file->readers || !is_large(file) || staging->keeps_all ||
        staging->is_peeking)
        return;
    file->is_cancelled = file->state == COMING;
    if (file->state == WHOLE) {
        close(file->fd);
        file->state = ABSENT;
    }
    if (file->state == ABSENT)
        unlink(file->path);
}

/* Leaves the lock while it works. */
static void fetch(struct staged_file *file)
{
    struct staging *staging = file->staging;
    struct error why = { 0 };

    file->state = COMING;
    file->is_cancelled = false;
    pthread_mutex_unlock(&staging->lock);
    int fd = open_local(file->path, &why);
    bool failed = fd < 0 || download(file, fd, &why);

    if (failed && fd >= 0)
        close(fd);
    pthread_mutex_lock(&staging->lock);
    file->fd = fd;
    if (!failed)
        file->state = WHOLE;
    else if (file->is_cancelled)
        file->state = ABSENT;
    else
        file->state = file->readers ? FAILED : POSTPONED;
    if (file->state == FAILED)
        file->err = arena_copy(&staging->arena, &why, sizeof why);
    if (file->is_cancelled && !staging->is_closing)
        release_if_unwanted(file);
    pthread_cond_broadcast(&staging->changed);
}

static struct staged_file *next_expected(const struct staging *staging)
{
    struct staged_file *next = NULL;

    for (struct staged_file *file = staging->files; file < staging->files + staging->count; file++)
        if (file->rank && file->state == ABSENT && (!next || file->rank < next->rank))
            next = file;
    return next;
}

static void *fetch_ahead(void *context)
{
    struct staging *staging = context;

    pthread_mutex_lock(&staging->lock);
    while (!staging->is_closing) {
        struct staged_file *file = next_expected(staging);
        if (file)
            fetch(file);
        else
            pthread_cond_wait(&staging->changed, &staging->lock);
    }
    pthread_mutex_unlock(&staging->lock);
    return NULL;
}

/* ---- Reading ---- */

/* A reader that finds no download under way does it itself. */
static int read_whole(struct staged_file *file, uint64_t offset, void *out, size_t size,
                      struct error *err)
{
    struct staging *staging = file->staging;

    file->readers++;
    file->is_known = true;
    while (file->state != WHOLE && file->state != FAILED)
        if (file->state != COMING)
            fetch(file);
        else
            pthread_cond_wait(&staging->changed, &staging->lock);
    int status = -1;

    if (file->state == FAILED) {
        *err = *file->err;
    } else {
        pthread_mutex_unlock(&staging->lock);
        status = read_local(file->fd, file->path, offset, out, size, err);
        pthread_mutex_lock(&staging->lock);
    }
    file->readers--;
    return status;
}

static int read_file(struct remote_file *remote, uint64_t offset, void *out, size_t size,
                     struct error *err)
{
    struct staged_file *file = (struct staged_file *)remote;
    struct staging *staging = file->staging;

    if (offset + size > remote->size)
        return refuse(err, "%s: is cut short; tell the model's owner", file->title);
    if (!size)
        return 0;
    pthread_mutex_lock(&staging->lock);
    bool is_probe = !offset && size <= DOWNLOAD_PROBE_BYTES && size < remote->size;
    bool peeks = staging->is_peeking && file->state == ABSENT &&
                 (is_probe || is_shard_name(file->entry->path));
    int status = peeks ? 0 : read_whole(file, offset, out, size, err);

    pthread_mutex_unlock(&staging->lock);
    return peeks ? peek(file, offset, out, size, err) : status;
}

/* ---- What a job says ---- */

static struct staging *staging_of(const struct remote_file *remote)
{
    return ((const struct staged_file *)remote)->staging;
}

/* Whether it is a remote file that is large enough to be deleted after use. */
static bool is_staged(const struct input_file *file)
{
    return file && file->remote && is_large((const struct staged_file *)file->remote);
}

void file_queue_add(file_queue *queue, const struct input_file *file)
{
    if (!is_staged(file))
        return;
    for (size_t i = 0; i < queue->count; i++)
        if (queue->items[i] == file->remote)
            return;
    array_push(queue, file->remote);
}

uint64_t file_queue_bytes(const file_queue *queue)
{
    uint64_t bytes = 0;

    for (size_t i = 0; i < queue->count; i++)
        bytes += queue->items[i]->size;
    return bytes;
}

void staging_expect(const file_queue *queue)
{
    if (!queue->count)
        return;
    struct staging *staging = staging_of(queue->items[0]);

    pthread_mutex_lock(&staging->lock);
    staging->is_peeking = false;
    for (size_t i = 0; i < staging->count; i++)
        staging->files[i].rank = 0;
    for (size_t i = 0; i < queue->count; i++) {
        struct staged_file *file = (struct staged_file *)queue->items[i];
        file->rank = 1 + i;
        file->is_known = true;
    }
    for (size_t i = 0; i < staging->count; i++)
        release_if_unwanted(&staging->files[i]);
    pthread_cond_broadcast(&staging->changed);
    pthread_mutex_unlock(&staging->lock);
}

void staging_keep_all(const struct input_file *file)
{
    struct staging *staging = staging_of(file->remote);

    pthread_mutex_lock(&staging->lock);
    staging->keeps_all = true;
    pthread_mutex_unlock(&staging->lock);
}

const char *staging_folder(const struct input_file *file)
{
    return staging_of(file->remote)->folder;
}

uint64_t staging_bytes(const struct input_file *file)
{
    const struct staging *staging = staging_of(file->remote);
    uint64_t bytes = 0;

    for (size_t i = 0; i < staging->count; i++)
        bytes += bytes_on_disk(staging->files[i].path);
    return bytes;
}

bool staging_assume(const struct input_file *file, uint64_t offset, const void *bytes, size_t size)
{
    struct staged_file *staged = (struct staged_file *)file->remote;

    if (!staged || file->seekable)
        return false;
    struct staging *staging = staged->staging;

    pthread_mutex_lock(&staging->lock);
    bool is_assumed = staged->state == ABSENT;

    if (is_assumed)
        array_push(&staged->assumptions,
                   (struct assumption){ offset, size, XXH3_64bits(bytes, size) });
    pthread_mutex_unlock(&staging->lock);
    return is_assumed;
}

/* ---- Opening ---- */

/* A run's identity has each file's time. This one changes only with the contents. */
static struct timespec time_for(const struct hub_entry *entry)
{
    enum { DIGITS = 15 };

    return (struct timespec){ .tv_sec = strtoll(short_printf("%.*s", DIGITS, entry->hash).text,
                                                NULL, 16) };
}

struct staging *staging_open(struct hub_client *client, const char *name, const char *path,
                             const hub_entry_list *entries, const char *folder,
                             struct reporter *reporter)
{
    struct staging *staging = allocate(1, sizeof *staging);
    struct arena *arena = &staging->arena;

    *staging = (struct staging){ client,
                                 reporter,
                                 folder,
                                 allocate(entries->count, sizeof *staging->files),
                                 entries->count,
                                 .lock = PTHREAD_MUTEX_INITIALIZER,
                                 .changed = PTHREAD_COND_INITIALIZER,
                                 .is_peeking = true };
    for (size_t i = 0; i < entries->count; i++) {
        const struct hub_entry *entry = &entries->items[i];
        staging->files[i] = (struct staged_file){
            { entry->size, time_for(entry), read_file },
            staging,
            entry,
            .hub_path = arena_printf(arena, "%s/%s", path, url_encoded(entry->path, true, arena)),
            .title = arena_printf(arena, "%s: %s", name, entry->path),
            .path = arena_printf(arena, "%s/%zu-%s", folder, i, entry->hash),
            .peek_path = arena_printf(arena, "%s/%zu.peeks", folder, i),
        };
    }
    for (size_t i = 0; i < DOWNLOADERS; i++)
        if (pthread_create(&staging->threads[i], NULL, fetch_ahead, staging))
            must(NULL);
    return staging;
}

struct remote_file *staging_file(struct staging *staging, size_t entry)
{
    return &staging->files[entry].remote;
}

void staging_close(struct staging *staging)
{
    if (!staging)
        return;
    pthread_mutex_lock(&staging->lock);
    staging->is_closing = true;
    for (size_t i = 0; i < staging->count; i++)
        staging->files[i].is_cancelled = true;
    pthread_cond_broadcast(&staging->changed);
    pthread_mutex_unlock(&staging->lock);
    for (size_t i = 0; i < DOWNLOADERS; i++)
        pthread_join(staging->threads[i], NULL);
    for (struct staged_file *file = staging->files; file < staging->files + staging->count;
         file++) {
        if (file->state == WHOLE)
            close(file->fd);
        free(file->has_block);
        free(file->assumptions.items);
    }
    free(staging->files);
    arena_free(&staging->arena);
    free(staging);
}
