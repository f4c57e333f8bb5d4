#include "src/stream/arrivals.h"

#include <stdlib.h>

#include "formats/manifest.h"
#include "src/source/reader.h"

/* Pieces come in the order of their items. */
static void add_stay(struct arrivals *arrivals, struct stay stay)
{
    for (size_t i = arrivals->stays.count; i--;)
        if (arrivals->stays.items[i].file == stay.file) {
            arrivals->stays.items[i].last_item = stay.last_item;
            return;
        }
    array_push(&arrivals->stays, stay);
}

void arrivals_add(struct arrivals *arrivals, const struct planned_file *file, uint64_t items)
{
    file_queue read = { 0 };

    for (const struct piece *piece = file->pieces; piece < file->pieces + file->piece_count;
         piece++) {
        uint64_t first = MIN(piece->offset / WINDOW_BYTES, items - 1);
        uint64_t last = MIN((piece->offset + piece->size) / WINDOW_BYTES, items - 1);

        read.count = 0;
        file_queue_add(&read, piece->file);
        queue_tensor(&read, piece->tensor);
        for (size_t i = 0; piece->join && i < piece->join->count; i++)
            queue_tensor(&read, piece->join->parts[i].tensor);
        for (size_t i = 0; i < read.count; i++)
            add_stay(arrivals, (struct stay){ read.items[i], arrivals->item_count + first,
                                              arrivals->item_count + last });
    }
    free(read.items);
    arrivals->item_count += items;
}

/* What is to be on disk while `item` is the first that is not done. */
struct outlook {
    file_queue queue;
    uint64_t horizon, next_change;
};

static struct outlook outlook_at(const struct arrivals *arrivals, uint64_t item)
{
    struct outlook outlook = { .horizon = UINT64_MAX, .next_change = UINT64_MAX };

    for (size_t i = 0; i < arrivals->stays.count && outlook.horizon == UINT64_MAX; i++) {
        struct stay stay = arrivals->stays.items[i];
        if (stay.last_item < item)
            continue;
        if (stay.first_item > item && outlook.queue.count >= STAGED_SHARDS) {
            outlook.horizon = stay.first_item;
        } else {
            array_push(&outlook.queue, stay.file);
            outlook.next_change = MIN(outlook.next_change, stay.last_item + 1);
        }
    }
    outlook.next_change = MIN(outlook.next_change, outlook.horizon);
    return outlook;
}

uint64_t arrivals_peak_bytes(const struct arrivals *arrivals)
{
    uint64_t peak = 0;

    for (uint64_t item = 0; item != UINT64_MAX;) {
        struct outlook outlook = outlook_at(arrivals, item);
        peak = MAX(peak, file_queue_bytes(&outlook.queue));
        item = outlook.next_change;
        free(outlook.queue.items);
    }
    return peak;
}

uint64_t arrivals_total_bytes(const struct arrivals *arrivals)
{
    uint64_t bytes = 0;

    for (size_t i = 0; i < arrivals->stays.count; i++)
        bytes += arrivals->stays.items[i].file->size;
    return bytes;
}

static void move_on(struct arrivals *arrivals)
{
    struct outlook outlook = outlook_at(arrivals, arrivals->first_undone);

    staging_expect(&outlook.queue);
    free(outlook.queue.items);
    arrivals->horizon = outlook.horizon;
    arrivals->next_change = outlook.next_change;
    pthread_cond_broadcast(&arrivals->moved);
}

void arrivals_start(struct arrivals *arrivals)
{
    if (!arrivals->stays.count)
        return;
    pthread_mutex_init(&arrivals->lock, NULL);
    pthread_cond_init(&arrivals->moved, NULL);
    arrivals->is_done = allocate(arrivals->item_count + 1, sizeof(bool));
    move_on(arrivals);
}

void arrivals_begin_item(struct arrivals *arrivals, uint64_t item)
{
    if (!arrivals->is_done)
        return;
    pthread_mutex_lock(&arrivals->lock);
    while (item >= arrivals->horizon)
        pthread_cond_wait(&arrivals->moved, &arrivals->lock);
    pthread_mutex_unlock(&arrivals->lock);
}

void arrivals_end_item(struct arrivals *arrivals, uint64_t item)
{
    if (!arrivals->is_done)
        return;
    pthread_mutex_lock(&arrivals->lock);
    arrivals->is_done[item] = true;
    while (arrivals->is_done[arrivals->first_undone])
        arrivals->first_undone++;
    if (arrivals->first_undone >= arrivals->next_change)
        move_on(arrivals);
    pthread_mutex_unlock(&arrivals->lock);
}

void arrivals_stop(struct arrivals *arrivals)
{
    if (!arrivals->is_done)
        return;
    pthread_mutex_lock(&arrivals->lock);
    arrivals->horizon = arrivals->next_change = UINT64_MAX;
    pthread_cond_broadcast(&arrivals->moved);
    pthread_mutex_unlock(&arrivals->lock);
}

void arrivals_free(struct arrivals *arrivals)
{
    free(arrivals->stays.items);
    free(arrivals->is_done);
}
