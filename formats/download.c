#include "formats/download.h"

#include <string.h>
#include <strings.h>

static bool begins(const char *start, size_t size, const char *prefix)
{
    return size >= strlen(prefix) && strncasecmp(start, prefix, strlen(prefix)) == 0;
}

bool is_lfs_pointer(const char *start, size_t size)
{
    return begins(start, size, "version https://git-lfs");
}

int check_download(const char *path, const char *start, size_t size, struct error *err)
{
    static const char zeros[8];

    if (size == 0)
        return refuse(err, "%s: the file is empty; copy or download it again", path);
    if (is_lfs_pointer(start, size))
        return refuse(err, "%s: a Git LFS pointer, not the file; download it again (git lfs pull)",
                      path);
    if (begins(start, size, "<!doctype") || begins(start, size, "<html"))
        return refuse(err, "%s: a web page, not the file; download it again", path);
    if (size >= sizeof zeros && memcmp(start, zeros, sizeof zeros) == 0)
        return refuse(
            err, "%s: starts with zeros, as an unfinished download does; download it again", path);
    return 0;
}
