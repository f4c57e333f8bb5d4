#include "src/plan/plan.h"

#include <stdlib.h>
#include <string.h>

enum { WIDEST_ELEMENT = 8 };

/* A weight and its companions, which stay in one shard. */
struct unit {
    size_t end;
    uint64_t header_bound, size_bound;
    const struct input_file *origin;
};

void plan_choose_values(const struct plan *plan, struct piece *piece, const char *name)
{
    const struct tensor *encoded = plan->encoded ? table_get(&plan->encoded->by_name, name) : NULL;

    piece->origin = piece->tensor->data->file;
    piece->keeps_codes = encoded || plan->policy->is_repack;
    if (encoded) {
        piece->tensor = encoded;
        piece->first_row = 0;
    }
}

static uint64_t tensor_size(const struct piece *piece)
{
    return shape_elements(piece->shape) * dtype_bytes(piece->dtype);
}

static struct unit unit_at(const struct plan *plan, size_t first)
{
    const struct piece *pieces = plan->tensors.items;
    struct unit unit = { .end = first, .origin = pieces[first].origin };

    do {
        uint64_t entry = header_entry_bound(pieces[unit.end].name, pieces[unit.end].shape);
        unit.header_bound += entry;
        unit.size_bound += entry + tensor_size(&pieces[unit.end]);
    } while (++unit.end < plan->tensors.count && pieces[unit.end].is_companion);
    return unit;
}

/* Where the shard that starts at tensor `first` ends. */
static size_t shard_end(const struct plan *plan, size_t first)
{
    uint64_t limit = plan->options->max_shard_size;
    struct unit shard = unit_at(plan, first);

    while (shard.end < plan->tensors.count) {
        struct unit next = unit_at(plan, shard.end);
        shard.header_bound += next.header_bound;
        shard.size_bound += next.size_bound;
        if (limit ? HEADER_BASE_BOUND + shard.size_bound > limit : next.origin != shard.origin)
            break;
        if (HEADER_BASE_BOUND + shard.header_bound > SAFETENSORS_MAX_HEADER)
            break;
        shard.end = next.end;
    }
    return shard.end;
}

static void assign_slots(struct planned_file *file, struct piece *tensors, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        tensors[i].first_slot =
            tensors[i].is_companion ? tensors[i - 1].first_slot : file->slot_count;
        file->slot_count += row_slots_of(&tensors[i]);
    }
}

/* What is made of the same rows of INT4 counts as one width, so that it stays together and the rows
 * are read from the disk once. */
static unsigned width_in_order(const struct piece *piece)
{
    bool is_int4 = encodes_rows(piece->recipe) && piece->encoding->code == CODE_INT4;

    return is_int4 && tensor_size(piece) % sizeof(float) == 0 ? sizeof(float)
                                                              : dtype_bytes(piece->dtype);
}

/* The format allows no padding, so wide elements come first: then each is aligned, and none
 * before the by-products is cut by the edge of a window. */
static void order_pieces(struct planned_file *file, const struct piece *tensors, size_t count)
{
    for (int by_product = 0; by_product < 2; by_product++)
        for (unsigned width = WIDEST_ELEMENT; width; width /= 2)
            for (size_t i = 0; i < count; i++)
                if (width_in_order(&tensors[i]) == width &&
                    is_by_product(tensors[i].recipe) == by_product)
                    file->pieces[file->piece_count++] = tensors[i];
}

static void add_shard(struct plan *plan, struct piece *tensors, size_t count)
{
    struct planned_file file = {
        .pieces = arena_allocate(&plan->arena, 1 + count, sizeof *file.pieces),
        .piece_count = 1, /* the header */
    };
    struct header_writer header;

    assign_slots(&file, tensors, count);
    order_pieces(&file, tensors, count);
    header_begin(&header, NULL);
    for (struct piece *piece = file.pieces + 1; piece <= file.pieces + count; piece++)
        header_add(&header, piece->name, piece->dtype, piece->shape);
    file.pieces[0].bytes = header_finish(&header, &plan->arena, &file.pieces[0].size);
    file.by_product_offset = file.size = file.pieces[0].size;

    for (struct piece *piece = file.pieces + 1; piece <= file.pieces + count; piece++) {
        piece->offset = file.size;
        piece->size = tensor_size(piece);
        file.size += piece->size;
        if (!is_by_product(piece->recipe))
            file.by_product_offset = file.size;
    }
    plan->tensor_bytes += header.data_size;
    array_push(&plan->files, file);
}

int plan_add_shards(struct plan *plan, bool numbers_lone_shard, struct reporter *reporter,
                    struct error *err)
{
    uint64_t limit = plan->options->max_shard_size;
    struct name_list oversize = { 0 };

    for (size_t first = 0, end; first < plan->tensors.count; first = end) {
        if (plan->files.count == MAX_SHARDS)
            return refuse(err,
                          "the output would have over %d shards; use a larger --max-shard-size",
                          MAX_SHARDS);
        end = shard_end(plan, first);
        add_shard(plan, plan->tensors.items + first, end - first);
        if (limit && plan->files.items[plan->files.count - 1].size > limit)
            name_list_add(&oversize, plan->tensors.items[first].name);
    }
    if (oversize.count)
        report_note(reporter, "larger than --max-shard-size, so each has a shard to itself: %s",
                    oversize.text);

    plan->shard_count = plan->files.count;
    for (size_t i = 0; i < plan->shard_count; i++)
        plan->files.items[i].name =
            plan->shard_count == 1 && !numbers_lone_shard
                ? arena_printf(&plan->arena, "%s.safetensors", plan->shard_stem)
                : arena_printf(&plan->arena, "%s-%05zu-of-%05zu.safetensors", plan->shard_stem,
                               i + 1, plan->shard_count);
    plan->tensor_count = plan->tensors.count;
    free(plan->tensors.items);
    memset(&plan->tensors, 0, sizeof plan->tensors);
    return 0;
}

static void add_whole_file(struct plan *plan, const char *name, struct piece piece)
{
    array_push(&plan->files,
               (struct planned_file){ .name = name,
                                      .size = piece.size,
                                      .pieces = arena_copy(&plan->arena, &piece, sizeof piece),
                                      .piece_count = 1,
                                      .by_product_offset = piece.size });
}

void plan_add_text(struct plan *plan, const char *name, const char *text)
{
    add_whole_file(plan, name,
                   (struct piece){ .recipe = RECIPE_BYTES, .bytes = text, .size = strlen(text) });
}

void plan_add_copy(struct plan *plan, const struct side_file *side)
{
    add_whole_file(
        plan, side->name,
        (struct piece){ .recipe = RECIPE_COPY_FILE, .file = &side->file, .size = side->file.size });
}

void plan_add_index(struct plan *plan)
{
    struct index_writer index;

    index_begin(&index, plan->tensor_bytes);
    for (size_t i = 0; i < plan->shard_count; i++) {
        const struct planned_file *shard = &plan->files.items[i];
        for (size_t k = 1; k < shard->piece_count; k++)
            index_add(&index, shard->pieces[k].name, shard->name);
    }
    plan_add_text(plan, arena_printf(&plan->arena, "%s" INDEX_SUFFIX, plan->shard_stem),
                  index_finish(&index, &plan->arena));
}

void plan_free(struct plan *plan)
{
    if (!plan)
        return;
    free(plan->files.items);
    free(plan->tensors.items);
    table_free(&plan->vector_folds);
    policy_free(plan->policy);
    arena_free(&plan->arena);
    free(plan);
}

uint64_t plan_shard_bytes(const struct plan *plan)
{
    uint64_t bytes = 0;

    for (size_t i = 0; i < plan->shard_count; i++)
        bytes += plan->files.items[i].size;
    return bytes;
}

uint64_t plan_bytes(const struct plan *plan)
{
    uint64_t bytes = 0;

    for (size_t i = 0; i < plan->files.count; i++)
        bytes += plan->files.items[i].size;
    return bytes;
}
