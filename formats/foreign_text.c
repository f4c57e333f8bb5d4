#include "formats/foreign_text.h"

#include "base/text.h"

static const struct foreign_kind {
    size_t offset;
    const char *magic, *name;
    const char *batches; /* of a table: the Python that yields them */
} kinds[] = {
    { 0, "PAR1\x15", "a Parquet table", "parquet.ParquetFile(sys.argv[1]).iter_batches()" },
    { 0, "\xff\xff\xff\xff", "an Arrow table", "ipc.open_stream(sys.argv[1])" },
    { 0, "ARROW1", "an Arrow table", "ipc.open_file(sys.argv[1]).read_all().to_batches()" },
    { 0, "PK\3\4", "a zip archive", NULL },
    { 0, "\3757zXZ", "an xz archive", NULL },
    { 4, "1AY&SY", "a bzip2 archive", NULL },
};

static int refuse_table(const char *path, const struct foreign_kind *kind, struct error *err)
{
    struct arena arena = { 0 };
    const char *output = arena_printf(&arena, "%s.jsonl", last_part(path, '/'));

    error_add(err, BLAME_INPUT,
              "%s: %s is not read. This command, which needs pyarrow (pip install pyarrow), "
              "converts it; then give %s instead:\n"
              "  python3 -c 'import json, sys; from pyarrow import ipc, parquet; "
              "sys.stdout.writelines(json.dumps(row, default=str) + \"\\n\" for batch in %s "
              "for row in batch.to_pylist())' %s >%s",
              path, kind->name, output, kind->batches, shell_quoted(path, &arena),
              shell_quoted(output, &arena));
    arena_free(&arena);
    return -1;
}

static bool has_magic(struct span start, size_t offset, const char *magic)
{
    return offset < start.size &&
           span_starts_with(span_between(start, offset, start.size), span_of(magic));
}

static int refuse_archive(const char *path, const char *name, struct error *err)
{
    return refuse(err, "%s: %s is not read; unpack it, and give the text file inside", path, name);
}

int check_not_foreign(const char *path, struct span start, struct error *err)
{
    for (const struct foreign_kind *kind = kinds; kind < kinds + COUNT_OF(kinds); kind++)
        if (has_magic(start, kind->offset, kind->magic))
            return kind->batches ? refuse_table(path, kind, err)
                                 : refuse_archive(path, kind->name, err);
    /* Prose too may have "ustar" there, but not a NUL before it. */
    if (has_magic(start, 257, "ustar") && !start.bytes[256])
        return refuse_archive(path, "a tar archive", err);
    return 0;
}
