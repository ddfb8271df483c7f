// The frame of the verdict corpus. `PROGRAM CASE [control]` runs one case in ticks of 10 ms, and then says how much
// the function `culprit` should have resident.
#pragma once
#include "workload.h"

static int is_control;
static size_t ticks;
static size_t expected;

struct scenario {
    const char *name;
    void (*prepare)(void);
    void (*tick)(size_t);
    const char *culprit;
};

static inline void run_ticks(void (*tick)(size_t)) {
    double start = seconds();
    for (size_t index = 0; index < ticks; index++) {
        tick(index);
        double next = start + (index + 1) * 0.01;
        // Churn fills the time to the next tick with blocks that are freed at once.
        if (getenv("CHURN"))
            while (seconds() < next)
                for (int round = 0; round < 100; round++) free(keep(malloc(24 + round % 8 * 24)));
        double left = next - seconds();
        if (left > 0) usleep(left * 1e6);
    }
}

static inline int run(const struct scenario *scenarios, size_t count, char **arguments) {
    const char *duration = getenv("SECONDS_TO_RUN");
    ticks = 100 * atoi(duration ? duration : "8");
    is_control = arguments[2] != NULL;
    for (const struct scenario *scenario = scenarios; scenario < scenarios + count; scenario++) {
        if (strcmp(scenario->name, arguments[1]) != 0) continue;
        if (scenario->prepare) scenario->prepare();
        ready();
        run_ticks(scenario->tick);
        if (!is_control) say("expect %s %zu", scenario->culprit, expected);
        done();
    }
    return 2;
}
