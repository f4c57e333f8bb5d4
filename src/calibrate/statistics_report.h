/* What a user should know of a statistics file: how many tokens the routed experts saw, which
 * layers are dead, and if it has no checksum. */
#pragma once

#include "base/report.h"
#include "src/calibrate/statistics.h"

void statistics_report(const struct statistics *statistics, struct reporter *reporter);
