// What every workload shares. A workload says "ready", waits for a line, does its work, says what a correct
// report holds, says "done", and waits for its input to end. Nothing here allocates.
#pragma once
#include <errno.h>
#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define KIB 1024UL
#define MIB (1024 * KIB)
#define PAGE (4 * KIB)

// A function that keeps its name and its own frame.
#define SITE __attribute__((noipa))

#define CHECK(condition)                                                                 \
    do {                                                                                 \
        if (!(condition)) {                                                              \
            dprintf(2, "%s:%d: %s: %s\n", __FILE__, __LINE__, #condition, strerror(errno)); \
            _exit(99);                                                                   \
        }                                                                                \
    } while (0)

// Stops the compiler from removing an allocation, or turning the call into a jump.
static inline void *keep(void *pointer) {
    __asm__ volatile("" : "+r"(pointer) : : "memory");
    return pointer;
}

static inline void *filled(void *pointer, size_t size) {
    CHECK(pointer != NULL && pointer != MAP_FAILED);
    return keep(memset(keep(pointer), 1, size));
}

static inline __attribute__((always_inline)) char *map_anonymous(size_t size, int flags) {
    void *pointer = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
    CHECK(pointer != MAP_FAILED);
    return (char *)pointer;
}

static inline __attribute__((format(printf, 1, 2))) void say(const char *format, ...) {
    char line[256];
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(line, sizeof line - 1, format, arguments);
    va_end(arguments);
    line[length++] = '\n';
    CHECK(write(1, line, length) == length);
}

// Returns 0 at the end of the input.
static inline int await_line(void) {
    char byte;
    ssize_t count;
    while ((count = read(0, &byte, 1)) != 0)
        if (count == 1 ? byte == '\n' : errno != EINTR) return count == 1;
    return 0;
}

static inline void ready(void) {
    say("ready");
    await_line();
}

static inline __attribute__((noreturn)) void done(void) {
    say("done");
    while (await_line()) {}
    _exit(0);
}

// Long enough for the tracer to react to what has just happened, in an emulated guest too.
static inline void pause_for_tracer(void) { sleep(getenv("SLOW_MACHINE") ? 5 : 1); }

static inline double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

// The kernel's own answer to how much of a range is in RAM.
static inline size_t resident(void *start, size_t size) {
    unsigned char pages[512];
    size_t total = 0;
    for (size_t offset = 0; offset < size; offset += sizeof pages * PAGE) {
        size_t part = size - offset < sizeof pages * PAGE ? size - offset : sizeof pages * PAGE;
        CHECK(mincore((char *)start + offset, part, pages) == 0);
        for (size_t page = 0; page < part / PAGE; page++) total += (pages[page] & 1) * PAGE;
    }
    return total;
}

static inline char *huge_aligned(char *pointer) {
    return (char *)(((uintptr_t)pointer + 2 * MIB - 1) & -(2 * MIB));
}
