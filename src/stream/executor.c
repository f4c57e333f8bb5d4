#include "src/stream/executor.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/parallel.h"
#include "src/stream/output.h"
#include "src/stream/window.h"

/* How many items beyond those being worked on are read ahead. */
enum { READ_AHEAD = 8, NON_FINITE_WARNINGS = 20 };

/* A file to be written. Its last windows, those with by-products, are not items: whoever
 * finishes its last item goes on to write them, and then delivers the file. */
struct task {
    const struct planned_file *file;
    struct delivery *delivery;
    uint64_t first_item, item_count;
    atomic_uint_fast64_t items_left;

    pthread_mutex_t opening;
    struct output output;
    struct row_slot *slots; /* NULL unless the output is open */
};

/* One thread's. */
struct stream_worker {
    struct filler filler;
    struct compressor compressor;
    struct error err;
};

struct executor {
    const struct execution *execution;
    struct task *tasks;
    size_t task_count;
    uint64_t item_count;
    bool drops_source_pages;
    struct arrivals arrivals;
    atomic_uint_fast64_t next_item;
    atomic_bool has_failed;

    pthread_mutex_t lock; /* for the reporter and all below */
    struct progress progress;
    struct table non_finite;
    struct error *err;
};

uint64_t executor_fixed_bytes(const struct plan *plan)
{
    /* The manifest's text is held up to four times over while it is built. */
    enum { PER_WINDOW = 4 * 20 + 16, PER_FILE = 2048 };
    return window_count(plan_bytes(plan)) * PER_WINDOW + plan->files.count * PER_FILE;
}

uint64_t executor_worker_bytes(const struct plan *plan)
{
    const uint64_t thread_bytes = 512 * KIB; /* stack and allocator */
    uint64_t slots = 0;

    /* There are never more files open than workers, and one. */
    for (size_t i = 0; i < plan->shard_count; i++)
        slots = MAX(slots, plan->files.items[i].slot_count);
    return filler_bytes(plan) + 2 * slots * sizeof(struct row_slot) + thread_bytes +
           (plan->options->compresses ? compressor_bytes(WINDOW_BYTES) : 0);
}

static struct task *task_of(const struct executor *executor, uint64_t item)
{
    return &executor->tasks[last_at_most(executor->tasks, executor->task_count, first_item, item)];
}

static void read_ahead(const struct executor *executor, uint64_t item)
{
    if (item >= executor->item_count)
        return;
    const struct task *task = task_of(executor, item);
    window_advise(window_of(task->file, item - task->first_item), POSIX_FADV_WILLNEED);
}

static void warn_non_finite(void *context, const struct tensor *tensor)
{
    struct executor *executor = context;

    pthread_mutex_lock(&executor->lock);
    if (!table_add(&executor->non_finite, tensor->name, tensor) &&
        executor->non_finite.count <= NON_FINITE_WARNINGS)
        report_warning(
            executor->execution->reporter,
            "%s: %s holds NaN or infinity, which is carried over; the file may be damaged",
            tensor->data->file->path, tensor->name);
    pthread_mutex_unlock(&executor->lock);
}

static void count_progress(struct executor *executor, uint64_t bytes)
{
    struct reporter *reporter = executor->execution->reporter;

    pthread_mutex_lock(&executor->lock);
    executor->progress.done += bytes;
    reporter->progress(reporter, &executor->progress);
    pthread_mutex_unlock(&executor->lock);
}

static int open_task(struct task *task, struct error *err)
{
    int status = 0;

    pthread_mutex_lock(&task->opening);
    if (!task->slots) {
        status = output_create(&task->output, err);
        task->slots = status ? NULL : allocate(task->file->slot_count, sizeof *task->slots);
    }
    pthread_mutex_unlock(&task->opening);
    return status;
}

static int write_window(struct executor *executor, struct stream_worker *worker, struct task *task,
                        uint64_t index)
{
    struct filler *filler = &worker->filler;
    struct window window = window_of(task->file, index);
    size_t size = window.end - window.begin;

    if (window_fill(filler, window, task->slots, &worker->err))
        return -1;
    if (executor->drops_source_pages) {
        reader_release(&filler->reader);
        window_advise(window, POSIX_FADV_DONTNEED);
    }
    task->delivery->record.checksums[index] = XXH3_64bits(filler->bytes, size);
    if (output_write(&task->output, index, filler->bytes, size, &worker->compressor, &worker->err))
        return -1;
    count_progress(executor, size);
    return 0;
}

/* `checked` is the file that was checked last. */
static int check_piece(const struct piece *piece, const struct input_file **checked,
                       struct error *err)
{
    const struct tensor *tensor = piece->tensor;
    const struct fold *fold = piece->fold;
    const struct input_file *sources[] = { tensor ? tensor->data->file : piece->file,
                                           tensor && tensor->scale ? tensor->scale->file : NULL,
                                           fold ? fold->columns.file : NULL,
                                           fold ? fold->rows.file : NULL };

    for (size_t i = 0; i < COUNT_OF(sources); i++) {
        if (!sources[i] || sources[i] == *checked)
            continue;
        if (input_check_unchanged(sources[i], err))
            return -1;
        *checked = sources[i];
    }
    return 0;
}

/* A source that is rewritten, or cut short within a page, reads wrong without any fault. */
static int check_sources(const struct planned_file *file, struct error *err)
{
    const struct input_file *checked = NULL;

    for (const struct piece *piece = file->pieces; piece < file->pieces + file->piece_count;
         piece++) {
        if (check_piece(piece, &checked, err))
            return -1;
        for (size_t i = 0; piece->join && i < piece->join->count; i++)
            if (check_piece(&piece->join->parts[i], &checked, err))
                return -1;
    }
    return 0;
}

static int finish_task(struct executor *executor, struct stream_worker *worker, struct task *task)
{
    struct error *err = &worker->err;

    for (uint64_t i = task->item_count; i < window_count(task->file->size); i++)
        if (write_window(executor, worker, task, i))
            return -1;
    if (check_sources(task->file, err))
        return -1;
    free(task->slots);
    task->slots = NULL;
    return output_finish(&task->output, err) ? -1 : deliver(task->delivery, err);
}

static int run_item(struct executor *executor, struct stream_worker *worker, struct task *task,
                    uint64_t item)
{
    read_ahead(executor, item + executor->execution->workers + READ_AHEAD);
    if (open_task(task, &worker->err) ||
        write_window(executor, worker, task, item - task->first_item))
        return -1;
    return atomic_fetch_sub(&task->items_left, 1) == 1 ? finish_task(executor, worker, task) : 0;
}

static void work(void *context, size_t thread)
{
    struct executor *executor = context;
    const struct execution *execution = executor->execution;
    struct stream_worker worker = { .filler = filler_make(execution->plan, execution->kernels) };

    (void)thread;
    worker.filler.on_non_finite = warn_non_finite;
    worker.filler.context = executor;
    while (!atomic_load(&executor->has_failed)) {
        uint64_t item = atomic_fetch_add(&executor->next_item, 1);
        if (item >= executor->item_count)
            break;
        struct task *task = task_of(executor, item);
        arrivals_begin_item(&executor->arrivals, item);
        if (atomic_load(&executor->has_failed)) {
            output_break(&task->output);
            break;
        }
        if (!run_item(executor, &worker, task, item)) {
            arrivals_end_item(&executor->arrivals, item);
            continue;
        }
        if (!atomic_exchange(&executor->has_failed, true))
            *executor->err = worker.err;
        arrivals_stop(&executor->arrivals);
        output_break(&task->output);
    }
    filler_release(&worker.filler);
    compressor_release(&worker.compressor);
}

/* The first window is always an item; if it holds by-products, it is the only one. */
static uint64_t item_count_of(const struct planned_file *file)
{
    bool has_by_products = file->by_product_offset < file->size;

    return has_by_products ? MAX(file->by_product_offset / WINDOW_BYTES, 1)
                           : window_count(file->size);
}

struct arrivals executor_arrivals(const struct plan *plan, const struct delivery *deliveries)
{
    struct arrivals arrivals = { 0 };

    for (size_t i = 0; i < plan->files.count && checkpoint_remote_shard(plan->source); i++)
        if (deliveries[i].is_due)
            arrivals_add(&arrivals, &plan->files.items[i], item_count_of(&plan->files.items[i]));
    return arrivals;
}

static void add_task(struct executor *executor, const struct planned_file *file,
                     struct delivery *delivery)
{
    struct task *task = &executor->tasks[executor->task_count++];

    task->file = file;
    task->delivery = delivery;
    task->first_item = executor->item_count;
    task->item_count = item_count_of(file);
    atomic_init(&task->items_left, task->item_count);
    pthread_mutex_init(&task->opening, NULL);
    output_init(&task->output, delivery->partial_path, delivery->path, file->size,
                delivery->is_compressed);
    executor->item_count += task->item_count;
    executor->progress.total += file->size;
}

static void release_tasks(struct executor *executor)
{
    for (struct task *task = executor->tasks; task < executor->tasks + executor->task_count;
         task++) {
        output_release(&task->output);
        if (executor->has_failed)
            unlink(task->delivery->partial_path);
        free(task->slots);
        pthread_mutex_destroy(&task->opening);
    }
    free(executor->tasks);
}

int executor_run(const struct execution *execution, struct error *err)
{
    const struct plan *plan = execution->plan;
    struct executor executor = {
        .execution = execution,
        .tasks = allocate(plan->files.count, sizeof *executor.tasks),
        .drops_source_pages = checkpoint_exceeds_memory(plan->source),
        .arrivals = executor_arrivals(plan, execution->deliveries),
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .progress = { .activity = "writing" },
        .err = err,
    };

    for (size_t i = 0; i < plan->files.count; i++)
        if (execution->deliveries[i].is_due)
            add_task(&executor, &plan->files.items[i], &execution->deliveries[i]);
    arrivals_start(&executor.arrivals);
    count_progress(&executor, 0);
    for (uint64_t item = 0; item < execution->workers + READ_AHEAD; item++)
        read_ahead(&executor, item);

    parallel_for(execution->workers, execution->workers, work, &executor);

    if (executor.non_finite.count > NON_FINITE_WARNINGS)
        report_warning(execution->reporter, "%zu tensors in all hold NaN or infinity",
                       executor.non_finite.count);
    table_free(&executor.non_finite);
    arrivals_free(&executor.arrivals);
    release_tasks(&executor);
    return executor.has_failed ? -1 : 0;
}
