#include "src/calibrate/saver.h"

#include <string.h>

#include "base/host.h"

/* The results must be on disk before the point that vouches for them. */
static int save(const struct saver *saver, const struct states *states, struct matrix buffer,
                struct error *err)
{
    if (statistics_sync(saver->statistics, err) ||
        (saver->work && work_writer_sync(saver->work, err)))
        return -1;
    return resume_point_save(saver->path, &saver->setup->provenance, saver->point, states, buffer,
                             err);
}

static void *save_copy(void *context)
{
    struct saver *saver = context;

    save(saver, &saver->copy, states_in_memory(&saver->copy), &saver->err);
    return NULL;
}

static int await(struct saver *saver, struct error *err)
{
    if (!saver->is_running)
        return 0;
    pthread_join(saver->thread, NULL);
    saver->is_running = false;
    if (!has_error(&saver->err)) {
        saver->statistics->is_kept = true;
        return 0;
    }
    if (!has_error(err))
        *err = saver->err;
    return -1;
}

static void copy_token(void *context, size_t token)
{
    const struct row_job *job = context;

    memcpy(row_of(job->out, token), row_of(job->in, token), job->in.cols * sizeof(float));
}

/* False if the caller has to save the states itself. */
static bool start_saving(struct saver *saver, const struct pass *pass, const struct states *states)
{
    if (!saver->setup->saves_beside)
        return false;
    if (!saver->copy.values)
        states_open(&saver->copy, states->tokens, states->width, NULL, &saver->err);
    pass_for_rows(
        pass, copy_token,
        (struct row_job){ states_in_memory(&saver->copy), .in = states_in_memory(states) });
    saver->is_running = !pthread_create(&saver->thread, NULL, save_copy, saver);
    return saver->is_running;
}

int saver_offer(struct saver *saver, size_t layers, struct forward *forward,
                const struct states *states, struct error *err)
{
    if (host_seconds() < saver->last_time + saver->setup->save_seconds)
        return 0;
    if (await(saver, err) || checkpoint_check_unchanged(saver->setup->model->checkpoint, err))
        return -1;
    saver->point = (struct resume_point){ .sublayers = SUBLAYERS_PER_LAYER * layers };
    if (saver->work)
        saver->point.work = (struct work_mark){ saver->work->size, saver->work->checksum };
    if (!start_saving(saver, &forward->pass, states)) {
        if (save(saver, states, forward_spare_rows(forward, states), err))
            return -1;
        saver->statistics->is_kept = true;
    }
    saver->last_time = host_seconds();
    return 0;
}

int saver_finish(struct saver *saver, struct error *err)
{
    int status = await(saver, err);

    states_close(&saver->copy);
    return status;
}
