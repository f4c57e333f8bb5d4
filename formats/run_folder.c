#include "formats/run_folder.h"

#include <stdlib.h>

#include "base/file.h"
#include "base/text.h"
#include "formats/config.h"
#include "formats/manifest.h"

const char *receipt_path(const char *folder, size_t shard, struct arena *arena)
{
    return arena_printf(arena, "%s/" RUN_FOLDER "/%05zu.receipt", folder, shard + 1);
}

const char *shares_text(const unsigned *owners, size_t shards, unsigned parts, struct arena *arena)
{
    struct text_stream stream;
    FILE *out = text_stream_open(&stream);

    fprintf(out, "{\"parts\": %u, \"owners\": [", parts);
    for (size_t i = 0; i < shards; i++)
        fprintf(out, "%s%u", i ? ", " : "", owners[i]);
    fputs("]}\n", out);
    return text_stream_close(&stream, arena);
}

static bool lists_config(const char *manifest, struct arena *arena)
{
    struct error ignored = { 0 };
    file_record_list records = { 0 };
    bool found = false;

    manifest_read(manifest, arena, &records, &ignored);
    for (size_t i = 0; i < records.count; i++)
        found |= text_is(records.items[i].name, CONFIG_NAME);
    free(records.items);
    return found;
}

/* A config is published after the manifest, and is partial till then. A part that was killed may
 * have left a partial file in a finished folder too. */
static bool is_unfinished(const char *folder, struct arena *arena)
{
    const char *manifest = arena_printf(arena, "%s/" MANIFEST_NAME, folder);
    struct error ignored = { 0 };
    const char **names =
        list_folder(arena_printf(arena, "%s/" RUN_FOLDER, folder), arena, &ignored);

    if (!names)
        return false;
    while (*names && !ends_with(*names, PARTIAL_SUFFIX))
        names++;
    return !path_exists(manifest) || (*names && lists_config(manifest, arena));
}

/* "2/8, 5/8". The parts that have shards are numbered no higher than there are shards. */
static const char *missing_parts(const char *folder, json_object *shares, struct arena *arena)
{
    json_object *owners = json_member(shares, "owners");
    size_t count = json_length(owners);
    bool *is_missing = arena_allocate(arena, count + 1, sizeof *is_missing);
    struct text_stream stream;
    FILE *out = text_stream_open(&stream);

    for (size_t i = 0; i < count; i++) {
        uint64_t part = json_object_get_int64(json_object_array_get_idx(owners, i));
        if (part <= count && !path_exists(receipt_path(folder, i, arena)))
            is_missing[part] = true;
    }
    for (size_t part = 1; part <= count; part++)
        if (is_missing[part])
            fprintf(out, "%s%zu/%d", ftell(out) ? ", " : "", part,
                    (int)json_integer(shares, "parts", 0));
    return text_stream_close(&stream, arena);
}

static int refuse_unfinished(const char *folder, struct arena *arena, struct error *err)
{
    struct error ignored = { 0 };
    json_object *shares =
        json_load(arena_printf(arena, "%s/" RUN_FOLDER "/" SHARES_NAME, folder), &ignored);

    if (!shares)
        return refuse(err, "%s: the run that writes it is unfinished; run that command again first",
                      folder);
    const char *missing = missing_parts(folder, shares, arena);
    json_object_put(shares);
    if (!*missing)
        return refuse(err,
                      "%s: the run that writes it is unfinished, though every part is done; run "
                      "that command without --part to publish it",
                      folder);
    return refuse(err,
                  "%s: the run that writes it is unfinished; run the missing parts, or that "
                  "command without --part. Missing parts: %s",
                  folder, missing);
}

int check_run_finished(const char *folder, struct error *err)
{
    struct arena arena = { 0 };
    int status = is_unfinished(folder, &arena) ? refuse_unfinished(folder, &arena, err) : 0;

    arena_free(&arena);
    return status;
}
