#include "src/calibrate/watcher.h"

#include <math.h>
#include <omp.h>
#include <stdlib.h>

#include "quant/layer_math.h"

/* It stays where it is until the next call. */
static struct tally *tally_of(struct watcher *watcher, const struct place *place)
{
    struct tally *unused = NULL;

    for (size_t i = 0; i < watcher->tallies.count; i++) {
        struct tally *tally = &watcher->tallies.items[i];
        if (tally->place == place)
            return tally;
        if (!tally->place)
            unused = tally;
    }
    if (!unused)
        return array_push(&watcher->tallies, tally_start(place));
    *unused = tally_start(place);
    return unused;
}

static bool wants_bare(struct observer *observer, const struct place *place)
{
    return rotation_of(((struct watcher *)observer)->bases, place->space) != NULL;
}

static void rotate_rows(const struct team *team, const struct rotation *rotation, struct matrix x)
{
#pragma omp parallel for num_threads(team->size)
    for (size_t row = 0; row < x.rows; row++)
        rotate_runs(rotation, row_of(x, row), x.cols, team->workers[omp_get_thread_num()].scratch);
}

/* The next norm divides a token's error by the size of its state. The caller frees the weights. */
static float *weigh_tokens(const struct forward *forward, const struct sighting *sighting)
{
    struct matrix out = sighting->out;
    float *weights = allocate_floats(out.rows);

#pragma omp parallel for num_threads(forward->team.size)
    for (size_t row = 0; row < out.rows; row++)
        weights[row] = 1 / (forward->energies[sighting->tokens[row]] +
                            sum_of_squares(row_of(out, row), out.cols) / (float)out.cols + 1e-20f);
    return weights;
}

static void scale_rows(const struct team *team, struct matrix x, const float *weights)
{
#pragma omp parallel for num_threads(team->size)
    for (size_t row = 0; row < x.rows; row++)
        scale_all(row_of(x, row), x.cols, sqrtf(weights[row]));
}

static void see(struct observer *observer, const struct sighting *sighting)
{
    struct watcher *watcher = (struct watcher *)observer;
    const struct team *team = &watcher->forward->team;
    const struct rotation *rotation = rotation_of(watcher->bases, sighting->place->space);
    float *weights = sighting->out.values ? weigh_tokens(watcher->forward, sighting) : NULL;

    if (rotation)
        rotate_rows(team, rotation, sighting->x);
    tally_add(tally_of(watcher, sighting->place), sighting->x, weights, sighting->tokens,
              watcher->is_leader, team->size);
    if (watcher->refiner && weights)
        scale_rows(team, sighting->x, weights);
    if (watcher->refiner)
        watcher->refiner->see(watcher->refiner, sighting->place, sighting->x);
    free(weights);
}

static void see_output(struct observer *observer, struct matrix values)
{
    struct watcher *watcher = (struct watcher *)observer;
    const struct kernels *kernels = watcher->calibration->kernels;
    float peak = watcher->peak;

#pragma omp parallel for reduction(max : peak) num_threads(watcher->forward->team.size)
    for (size_t row = 0; row < values.rows; row++) {
        float most = kernels->max_magnitude(row_of(values, row), values.cols);
        peak = isnan(most) ? INFINITY : fmaxf(peak, most);
    }
    watcher->peak = peak;
}

static int not_finite(const struct watcher *watcher, const char *where, struct error *err)
{
    return refuse(
        err,
        "%s: NaN or infinity appears at %s, so a weight there or just before it is "
        "damaged; if the files' checksums are the publisher's, the release itself is faulty",
        watcher->calibration->model->checkpoint->path, where);
}

static int finish(struct observer *observer, const struct place *place, struct error *err)
{
    struct watcher *watcher = (struct watcher *)observer;
    struct tally *tally = tally_of(watcher, place);
    struct refiner *refiner = watcher->refiner;
    struct search_result found;

    if (!tally->is_finite || !isfinite(watcher->peak))
        return not_finite(watcher, place->name, err);
    if (search_place(tally, watcher->bases, &watcher->forward->team, watcher->forward->pool, &found,
                     err))
        return -1;
    tally_end(tally);
    if (statistics_write_place(watcher->writer, place, &found.summary, found.divisors, err))
        return -1;
    return refiner ? refiner->finish_place(refiner, place, &found, err) : 0;
}

struct watcher watcher_make(const struct calibration *calibration, const struct forward *forward,
                            const struct statistics_writer *writer)
{
    const struct sample_set *samples = calibration->samples;
    struct watcher watcher = {
        .observer = { wants_bare, see, finish, see_output },
        .calibration = calibration,
        .refiner = calibration->refiner,
        .bases = calibration->refiner ? calibration->refiner->bases : NULL,
        .forward = forward,
        .writer = writer,
        .is_leader = allocate(samples->ids.count, sizeof(bool)),
    };

    for (size_t i = 0; i < samples->all.count; i++)
        watcher.is_leader[samples->all.items[i].first] = true;
    return watcher;
}

void watcher_free(struct watcher *watcher)
{
    for (size_t i = 0; i < watcher->tallies.count; i++)
        tally_end(&watcher->tallies.items[i]);
    free(watcher->tallies.items);
    free(watcher->is_leader);
}
