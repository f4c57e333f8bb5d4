#include "src/source/reader.h"

#include <fcntl.h>
#include <stdlib.h>

#include "formats/view.h"

static const struct codec *const codecs[STORAGE_COUNT] = {
    [STORAGE_PLAIN] = &plain_codec,      [STORAGE_BYTES] = &byte_codec,
    [STORAGE_INT8_IN_I32] = &byte_codec, [STORAGE_PACKED] = &packed_codec,
    [STORAGE_VIEW] = &view_codec,
};

const struct codec *codec_of(const struct tensor *tensor)
{
    return is_transposed_mxfp4(tensor) ? &transposed_mxfp4_codec : codecs[tensor->storage];
}

_Static_assert(DATA_SPAN + (PART_COUNT - 1) * SCALE_SPAN + PART_COUNT * MAPPING_SLACK <=
                   READER_BYTES,
               "READER_BYTES covers the views");

struct reader reader_make(const struct kernels *kernels)
{
    struct reader reader = { .kernels = kernels };

    for (enum tensor_part part = 0; part < PART_COUNT; part++)
        reader.views[part].span = part == PART_DATA ? DATA_SPAN : SCALE_SPAN;
    return reader;
}

static void release_band(struct reader *reader)
{
    free(reader->band.bytes);
    reader->band = (struct band){ 0 };
    reader->views[PART_DATA].span = DATA_SPAN;
}

/* Divides the reader's memory as the tensor needs it. */
static void prepare_band(struct reader *reader, const struct tensor *tensor)
{
    if (!is_transposed_packing(tensor->packing) && !is_transposed_mxfp4(tensor)) {
        release_band(reader);
    } else if (!reader->band.bytes) {
        mapping_release(&reader->views[PART_DATA]);
        reader->views[PART_DATA].span = BAND_DATA_SPAN;
        reader->band.bytes = (uint8_t *)allocate_floats(BAND_BYTES / sizeof(float));
    }
}

void reader_release(struct reader *reader)
{
    release_band(reader);
    for (enum tensor_part part = 0; part < PART_COUNT; part++)
        mapping_release(&reader->views[part]);
}

/* A run of elements is at most three tiles: the end of a row, whole rows, and the start of one. */
static struct tile first_tile(const struct tensor *tensor, uint64_t first, uint64_t count)
{
    uint64_t row = first / tensor->cols, col = first % tensor->cols;

    if (col == 0 && count >= tensor->cols)
        return (struct tile){ row, 0, count / tensor->cols, tensor->cols };
    return (struct tile){ row, col, 1, MIN(count, tensor->cols - col) };
}

/* Sets `all`, which starts zeroed, to one range of each part. */
static void locate_elements(const struct tensor *tensor, uint64_t first, uint64_t count,
                            struct byte_range *all)
{
    for (uint64_t done = 0; done < count;) {
        struct tile tile = first_tile(tensor, first + done, count - done);
        struct byte_range own[PART_COUNT] = { 0 };

        codec_of(tensor)->locate(tensor, tile, own);
        for (enum tensor_part part = 0; part < PART_COUNT; part++) {
            if (!done)
                all[part] = own[part];
            all[part].begin = MIN(all[part].begin, own[part].begin);
            all[part].end = MAX(all[part].end, own[part].end);
        }
        done += tile.rows * tile.cols;
    }
}

void advise_elements(const struct tensor *tensor, uint64_t first, uint64_t count, int advice)
{
    struct byte_range ranges[PART_COUNT] = { 0 };

    if (count && tensor->storage == STORAGE_VIEW)
        tensor = view_advice(tensor, &first, &count, advice);
    /* Any row of transposed codes needs all of them, so the first fetches and the last drops. */
    if (count && is_transposed_packing(tensor->packing) &&
        (advice == POSIX_FADV_WILLNEED ? first > 0 : first + count < tensor->rows * tensor->cols))
        return;
    locate_elements(tensor, first, count, ranges);
    for (const struct byte_range *range = ranges; range < ranges + PART_COUNT; range++)
        if (range->stored)
            input_advise(range->stored->file, range->stored->offset + range->begin,
                         range->stored->offset + range->end, advice);
}

void queue_tensor(file_queue *queue, const struct tensor *tensor)
{
    struct byte_range ranges[PART_COUNT] = { 0 };

    if (!tensor)
        return;
    locate_elements(tensor, 0, tensor->rows * tensor->cols, ranges);
    for (const struct byte_range *range = ranges; range < ranges + PART_COUNT; range++)
        if (range->stored)
            file_queue_add(queue, range->stored->file);
}

void reader_expect(struct reader *reader, const struct tensor *tensor, uint64_t first,
                   uint64_t count)
{
    struct byte_range ranges[PART_COUNT] = { 0 };

    if (reader->expected.tensor == tensor && first >= reader->expected.first &&
        first + count <= reader->expected.end)
        return;
    locate_elements(tensor, first, count, ranges);
    reader->expected.tensor = tensor;
    reader->expected.first = first;
    reader->expected.end = first + count;
    reader->expected.data_end = ranges[PART_DATA].end;
    reader->panel.expected_end = count ? divide_up(first + count, tensor->cols) : 0;
}

struct request {
    int (*step)(const struct decoding *job); /* one of a codec's */
    struct decoding job;
};

static int run_guarded(void *context)
{
    const struct request *request = context;
    return request->step(&request->job);
}

bool is_stored_by_columns(const struct tensor *tensor)
{
    return is_transposed_packing(tensor->packing) || is_transposed_view(tensor);
}

/* A copy must hold little that is not needed: so it cannot serve a tensor whose rows are scattered,
 * and takes a part of a row by itself. Returns how far to look ahead in the data. */
static uint64_t prepare_views(struct reader *reader, const struct decoding *job)
{
    bool copies = reader->prefers_copies && !is_stored_by_columns(job->tensor);

    for (enum tensor_part part = 0; part < PART_COUNT; part++)
        reader->views[part].prefers_copy = copies;
    return copies && job->tile.cols < job->tensor->cols ? 0 : reader->expected.data_end;
}

static int run(struct reader *reader, struct request *request, struct error *err)
{
    prepare_band(reader, request->job.tensor);
    request->job.band = &reader->band;
    request->job.kernels = reader->kernels;
    request->job.views = reader->views;
    request->job.data_end = prepare_views(reader, &request->job);
    request->job.panel = &reader->panel;
    request->job.err = err;
    return mapping_guard(reader->views, PART_COUNT, run_guarded, request, err);
}

int reader_read_tile(struct reader *reader, const struct tensor *tensor, uint64_t row, uint64_t col,
                     struct matrix out, struct error *err)
{
    struct tile tile = { row, col, out.rows, out.cols };
    struct request request = { codec_of(tensor)->read,
                               { tensor, tile, out.values, .stride = out.stride } };

    /* The tiles beside it usually come next. */
    reader_expect(reader, tensor, row * tensor->cols, out.rows * tensor->cols);
    return out.rows && out.cols ? run(reader, &request, err) : 0;
}

/* Fills request->job.out with elements of `width` bytes. */
static int run_elements(struct reader *reader, struct request *request, uint64_t first,
                        size_t count, size_t width, struct error *err)
{
    struct decoding *job = &request->job;

    reader_expect(reader, job->tensor, first, count);
    for (uint64_t done = 0; done < count;) {
        job->tile = first_tile(job->tensor, first + done, count - done);
        job->stride = job->tile.cols;
        if (run(reader, request, err))
            return -1;
        done += job->tile.rows * job->tile.cols;
        job->out = (uint8_t *)job->out + job->tile.rows * job->tile.cols * width;
    }
    return 0;
}

int reader_read_at(struct reader *reader, const struct tensor *tensor, uint64_t first, float *out,
                   size_t count, struct error *err)
{
    struct request request = { codec_of(tensor)->read, { tensor, .out = out } };
    return run_elements(reader, &request, first, count, sizeof *out, err);
}

int reader_unpack(struct reader *reader, const struct tensor *tensor, uint64_t first, void *out,
                  size_t count, struct error *err)
{
    struct request request = { codec_of(tensor)->read, { tensor, .out = out, .unpacks = true } };
    size_t width = tensor->scale ? 1 : dtype_bytes(tensor->data->dtype);

    return run_elements(reader, &request, first, count, width, err);
}

int reader_read_grids(struct reader *reader, const struct tensor *tensor, uint64_t row,
                      struct affine *grids, struct error *err)
{
    struct request request = { codec_of(tensor)->read_grids,
                               { tensor, { row, 0, 1, tensor->cols }, .out = grids } };
    return run(reader, &request, err);
}
