/* Turns the hidden states after the model's last layer into the input of its MTP layer. */
#pragma once

#include "src/model/forward.h"

/* Which states the layer gets. vLLM gives it the final norm's output, and MindIE that norm's input.
 * Statistics must serve both, so there the samples take turns. */
enum mtp_feed { FEED_NORMED, FEED_UNNORMED, FEED_BY_TURNS };

/* Means over the tokens, for a rotation. */
struct mtp_means {
    double inverse_rms; /* of the states that the layer gets, if they are normed; else 1 */
    double *energies;   /* of each channel of the layer's input, once that is normed */
};

/* `means->energies` is the caller's, and starts zeroed. */
int mtp_make_input(struct forward *forward, const struct model *model, enum mtp_feed feed,
                   struct states *states, struct mtp_means *means, struct error *err);
