#include "src/model/expert_waves.h"

#include <pthread.h>

/* The most experts that run at once, and how many of them each lane gets in a wave. */
enum { MOST_LANES = 64, EXPERTS_PER_LANE = 6 };

/* The experts from `first` on run at once, each in a lane, and their outputs are added afterwards.
 */
struct wave {
    struct forward *forward;
    expert_task *task;
    void *context;
    size_t first, end;
    struct pass model; /* of each lane's pass */

    pthread_mutex_t lock;
    atomic_size_t failed_expert; /* the first, or SIZE_MAX */
    struct error *err;
};

unsigned expert_lanes_for(const struct model *model, unsigned workers)
{
    size_t lanes = MIN(model->architecture.routing.experts / 2, (size_t)MOST_LANES);

    return MAX(MIN(lanes, workers), 1);
}

void forward_size_add_lanes(struct forward_size *size, const struct model *model, size_t tokens,
                            unsigned lanes)
{
    const struct architecture *sizes = &model->architecture;
    size_t experts = MIN((size_t)lanes * EXPERTS_PER_LANE, sizes->routing.experts);

    if (lanes < 2)
        return;
    size->lanes = lanes;
    size->pool_values =
        MAX(size->pool_values, lanes * round_up(size->expert_pool_values, POOL_ALIGNMENT));
    size->wave_values =
        divide_up(tokens * sizes->routing.top_k * experts, sizes->routing.experts) * sizes->hidden;
}

/* Threads without a lane help those with one, and an expert with more tokens asks for more. */
static unsigned helpers_for(const struct wave *wave, size_t expert)
{
    const struct forward *forward = wave->forward;
    const size_t *starts = forward->queue.starts;
    size_t threads = wave->model.team.size, own = starts[expert + 1] - starts[expert];
    size_t usual = divide_up(threads, MIN(wave->end - wave->first, forward->lanes));

    return MIN(threads, 2 * usual + 4 * threads * own / MAX(forward->wave_rows.rows, 1));
}

static void run_in_lane(void *context, size_t item, unsigned lane)
{
    struct wave *wave = context;
    struct pass pass = wave->model;
    size_t expert = wave->first + item;
    struct error why = { 0 };

    if (expert > wave->failed_expert)
        return;
    pass.pool += lane * pass.pool_size;
    pass.team.size = helpers_for(wave, expert);
    if (wave->task(wave->context, &pass, expert, &why)) {
        pthread_mutex_lock(&wave->lock);
        if (expert < wave->failed_expert) {
            wave->failed_expert = expert;
            *wave->err = why;
        }
        pthread_mutex_unlock(&wave->lock);
    }
    pass_raise_peak(&wave->forward->pass, pass.peak);
}

static int run_wave(struct wave *wave)
{
    struct forward *forward = wave->forward;
    const size_t *starts = forward->queue.starts;

    forward->wave_start = starts[wave->first];
    forward->wave_rows = matrix_of(forward->wave_outputs, starts[wave->end] - starts[wave->first],
                                   forward->normed.width);
    wave->model = forward->pass;
    wave->model.is_in_wave = true;
    wave->model.experts_ahead = forward->lanes;
    wave->model.pool_size =
        forward->pass.pool_size / forward->lanes / POOL_ALIGNMENT * POOL_ALIGNMENT;
    parallel_for_lanes(forward->pass.team.size, forward->lanes, wave->end - wave->first,
                       run_in_lane, wave);
    if (wave->failed_expert != SIZE_MAX)
        return -1;
    return forward_add_expert_outputs(forward, forward->wave_start, forward->wave_rows, wave->err);
}

/* An expert that no wave has room for is run by the whole team. */
int run_expert_waves(struct forward *forward, expert_task *task, void *context, struct error *err)
{
    struct wave wave = {
        forward,   task, context, .lock = PTHREAD_MUTEX_INITIALIZER, .failed_expert = SIZE_MAX,
        .err = err
    };
    size_t room = forward->wave_values / forward->normed.width;

    for (; wave.first < forward->queue.experts; wave.first = wave.end) {
        wave.end = room ? expert_queue_wave_end(&forward->queue, wave.first, room) : 0;
        bool is_alone = wave.end < wave.first + 2;

        if (is_alone)
            wave.end = wave.first + 1;
        if (is_alone ? task(context, &forward->pass, wave.first, err) : run_wave(&wave))
            return -1;
    }
    return 0;
}
