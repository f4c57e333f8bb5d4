#include "src/stream/separation.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

/* Whether `path`, with links resolved, is `folder` or lies in it. Compares inodes, so that a
 * second mount of the same folder is seen through as well. */
static bool lies_in(const char *path, const char *folder)
{
    char resolved[PATH_MAX];
    struct stat wanted, status;

    if (stat(folder, &wanted) || !realpath(path, resolved))
        return false;
    for (;;) {
        if (stat(*resolved ? resolved : "/", &status) == 0 && status.st_dev == wanted.st_dev &&
            status.st_ino == wanted.st_ino)
            return true;
        char *slash = strrchr(resolved, '/');
        if (!slash)
            return false;
        *slash = '\0';
    }
}

static int overlaps(const char *folder, const char *source_path, struct error *err)
{
    return refuse(err,
                  "%s: overlaps the source (%s), which is never changed; choose a separate place",
                  folder, source_path);
}

int check_outside_source(const char *path, const struct checkpoint *source, struct error *err)
{
    struct arena arena = { 0 };
    const char *existing = nearest_existing(path, &arena);
    /* Such a path could lead anywhere once its folders are made. */
    bool climbs = !path_exists(path) &&
                  !is_contained_path(arena_printf(
                      &arena, "x/%s", path + (starts_with(path, existing) ? strlen(existing) : 0)));
    bool is_inside = source->folder && lies_in(existing, source->path);

    arena_free(&arena);
    if (climbs)
        return refuse(err, "%s: has \"..\" after a folder that does not exist; give a plain path",
                      path);
    return is_inside ? overlaps(path, source->path, err) : 0;
}

int check_no_overlap(const char *folder, const struct checkpoint *source,
                     const struct side_files *side, struct error *err)
{
    if (check_outside_source(folder, source, err))
        return -1;
    if (lies_in(source->path, folder))
        return overlaps(folder, source->path, err);
    for (size_t i = 0; i < source->shards.count; i++)
        if (lies_in(source->shards.shards[i].file.path, folder))
            return overlaps(folder, source->shards.shards[i].file.path, err);
    for (size_t i = 0; i < side->count; i++)
        if (lies_in(side->files[i].file.path, folder))
            return overlaps(folder, side->files[i].file.path, err);
    return 0;
}

int check_outside_output(const char *path, const char *folder, struct error *err)
{
    if (path && lies_in(path, folder))
        return refuse(err, "%s: lies in the output folder, where it would be deleted; move it out",
                      path);
    return 0;
}
