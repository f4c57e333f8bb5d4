/* Runs every input under a folder, without libFuzzer. Those named "good-*" must be accepted, or
 * they would be poor seeds, and those named "bad-*" refused. */
#include <stdlib.h>

#include "base/file.h"
#include "base/input.h"
#include "base/text.h"
#include "tests/fuzz/targets.h"

static int replay_file(const struct fuzz_target *target, const char *path, struct error *err)
{
    size_t size;
    char *bytes = read_whole_file(path, MIB, &size, err);

    if (!bytes)
        return -1;
    bool is_accepted = fuzz_target_run(target, bytes, size);
    free(bytes);
    if (!starts_with(last_part(path, '/'), is_accepted ? "good-" : "bad-"))
        return fail(err, "%s: was %s", path, is_accepted ? "accepted" : "refused");
    return 0;
}

static size_t replay_folder(const char *path, struct arena *arena, struct error *err)
{
    const struct fuzz_target *target = fuzz_target_named(last_part(path, '/'));
    const char **names = list_folder(path, arena, err);
    size_t count = 0;

    if (!target)
        error_add(err, BLAME_INPUT, "%s: no such target", path);
    for (; target && names && names[count]; count++)
        replay_file(target, arena_printf(arena, "%s/%s", path, names[count]), err);
    return count;
}

int main(int argc, char **argv)
{
    struct arena arena = { 0 };
    struct error err = { 0 };
    const char *folder = argc > 1 ? argv[1] : "tests/fuzz/inputs";
    size_t count = 0;

    for (const char **name = list_folder(folder, &arena, &err); name && *name; name++)
        count += replay_folder(arena_printf(&arena, "%s/%s", folder, *name), &arena, &err);
    arena_free(&arena);
    printf("replayed %zu inputs\n", count);
    if (has_error(&err))
        fprintf(stderr, "%s\n", err.message);
    return has_error(&err) || !count;
}
