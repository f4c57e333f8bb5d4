#include "src/stream/separation.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_LINKS = 40 }; /* that Linux follows in one path */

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

/* Whether `path` ends in `folder`, or on its way needs a name that lies there. realpath() would
 * hide the links in the middle of a chain, so each is put in the path in turn. */
static bool leads_through(const char *path, const char *folder)
{
    struct arena arena = { 0 };
    char target[PATH_MAX];
    bool found = lies_in(path, folder);
    size_t end = 0; /* no link is left before it */

    for (int links = 0; !found && path[end] && links <= MAX_LINKS;) {
        size_t start = end + strspn(path + end, "/");
        end = start + strcspn(path + start, "/");
        const char *parent = arena_copy(&arena, path, start),
                   *entry = arena_copy(&arena, path, end);
        ssize_t size = readlink(entry, target, sizeof target);

        found = !matches_any(entry + start, LIST("", ".", "..")) &&
                lies_in(start ? parent : ".", folder);
        if (size > 0) {
            const char *base = *target == '/' ? "" : parent;
            path = arena_printf(&arena, "%s%.*s%s", base, (int)size, target, path + end);
            end = strlen(base);
            links++;
        }
    }
    arena_free(&arena);
    return found;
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

/* Over all of a source, the files that are neither read nor copied too. */
struct walk {
    struct arena arena;
    const char *output, *existing; /* the output folder, and as much of its path as exists */
    ARRAY(const char *) pending;
    struct table visited; /* folders, with links resolved */
};

/* Returns an entry of `folder` that reaches the output, or NULL. */
static const char *visit(struct walk *walk, const char *folder)
{
    char resolved[PATH_MAX];
    struct error ignored = { 0 }; /* what cannot be listed is not copied */

    if (!realpath(folder, resolved) ||
        table_add(&walk->visited, arena_printf(&walk->arena, "%s", resolved), folder))
        return NULL;
    if (lies_in(walk->existing, folder))
        return folder;
    for (const char **name = list_folder(folder, &walk->arena, &ignored); name && *name; name++) {
        const char *path = arena_printf(&walk->arena, "%s/%s", folder, *name);
        if (leads_through(path, walk->output))
            return path;
        if (is_folder(path))
            array_push(&walk->pending, path);
    }
    return NULL;
}

static int check_tree(const char *output, const char *source, struct error *err)
{
    struct walk walk = { .output = output };
    const char *found = NULL;

    walk.existing = nearest_existing(output, &walk.arena);
    array_push(&walk.pending, source);
    while (walk.pending.count && !found)
        found = visit(&walk, walk.pending.items[--walk.pending.count]);
    int status = found ? overlaps(output, found, err) : 0;
    free(walk.pending.items);
    table_free(&walk.visited);
    arena_free(&walk.arena);
    return status;
}

int check_no_overlap(const char *folder, const struct checkpoint *source,
                     const struct side_files *side, struct error *err)
{
    if (check_outside_source(folder, source, err))
        return -1;
    if (leads_through(source->path, folder))
        return overlaps(folder, source->path, err);
    for (size_t i = 0; i < source->shards.count; i++)
        if (leads_through(source->shards.shards[i].file.path, folder))
            return overlaps(folder, source->shards.shards[i].file.path, err);
    for (size_t i = 0; i < side->count; i++)
        if (leads_through(side->files[i].file.path, folder))
            return overlaps(folder, side->files[i].file.path, err);
    return source->folder ? check_tree(folder, source->path, err) : 0;
}

int check_outside_output(const char *path, const char *folder, struct error *err)
{
    if (path && leads_through(path, folder))
        return refuse(err,
                      "%s: lies in the output folder or leads through it, where files are replaced "
                      "and deleted; move it out",
                      path);
    return 0;
}
