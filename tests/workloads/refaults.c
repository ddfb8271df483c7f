// Faults on pages that are resident already, beside true first touches. `refaults scanned|unscanned|numa`:
//   scanned     the pages are made inaccessible for a moment, and a handler opens each. The faults look like those of
//               NUMA balancing.
//   unscanned   the same, on pages that lie beyond the reach of the first censuses
//   numa        NUMA balancing itself causes them, on a machine with two nodes
#include "workload.h"

#include <sched.h>
#include <signal.h>

#define SIZE (8 * MIB)
#define EACH_PAGE(page, start, size) for (volatile char *page = (start); page < (start) + (size); page += PAGE)
enum { PAGEOUT = 21 };
enum { PRIVATE, SHARED, SHARED_FILE, PRIVATE_FILE, SORTS };

// The first half of each is filled before the trace, and the next quarter during it.
static char *ranges[SORTS];

static void open_page(int signal, siginfo_t *about, void *context) {
    (void)signal, (void)context;
    CHECK(mprotect((void *)((uintptr_t)about->si_addr & -PAGE), PAGE, PROT_READ | PROT_WRITE) == 0);
}

static char *map_range(int flags, int file) {
    char *start = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, flags, file, 0);
    CHECK(start != MAP_FAILED);
    madvise(start, SIZE, MADV_NOHUGEPAGE);
    return start;
}

static int new_file(void) {
    const char *folder = getenv("TMPDIR");
    int file = open(folder ? folder : "/tmp", O_TMPFILE | O_RDWR, 0600);
    CHECK(file >= 0 && ftruncate(file, SIZE) == 0);
    return file;
}

static void run_on(int cpu) {
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(cpu, &cpus);
    CHECK(sched_setaffinity(0, sizeof cpus, &cpus) == 0);
}

SITE void first_touches(void) {
    for (int sort = 0; sort < SORTS; sort++) EACH_PAGE(page, ranges[sort] + SIZE / 2, SIZE / 4) *page = 1;
}

SITE void reads_again(size_t size) {
    for (int sort = 0; sort < SORTS; sort++) EACH_PAGE(page, ranges[sort], size) (void)*page;
}

SITE void writes_again(size_t size) {
    for (int sort = 0; sort < SORTS; sort++) EACH_PAGE(page, ranges[sort], size) *page = 2;
}

SITE void reuses_dropped(char *start) { EACH_PAGE(page, start, SIZE / 8) *page = 3; }
SITE void fills_hole(char *start) { EACH_PAGE(page, start, SIZE / 8) *page = 3; }

static void close_pages(size_t size) {
    for (int sort = 0; sort < SORTS; sort++) CHECK(mprotect(ranges[sort], size, PROT_NONE) == 0);
}

// The kernel drops what it can, and this counts what it did drop.
static void leave_and_return(int memory_file) {
    CHECK(madvise(ranges[PRIVATE], SIZE / 8, MADV_FREE) == 0 && madvise(ranges[PRIVATE], SIZE / 8, PAGEOUT) == 0);
    CHECK(resident(ranges[PRIVATE], SIZE / 8) < SIZE / 16);
    reuses_dropped(ranges[PRIVATE]);
    CHECK(fallocate(memory_file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, SIZE / 8) == 0);
    pause_for_tracer();
    fills_hole(ranges[SHARED]);
    say("expect reuses_dropped %lu\nexpect fills_hole %lu", SIZE / 8, SIZE / 8);
}

int main(int count, char **arguments) {
    CHECK(count == 2);
    int memory_file = memfd_create("shared", 0);
    CHECK(memory_file >= 0 && ftruncate(memory_file, SIZE) == 0);
    CHECK(sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = open_page, .sa_flags = SA_SIGINFO}, NULL) == 0);
    // On one CPU, no page waits in another's batch, where it could not be dropped.
    run_on(strcmp(arguments[1], "numa") == 0 ? 0 : sched_getcpu());
    ranges[PRIVATE] = map_range(MAP_PRIVATE | MAP_ANONYMOUS, -1);
    ranges[SHARED] = map_range(MAP_SHARED, memory_file);
    ranges[SHARED_FILE] = map_range(MAP_SHARED, new_file());
    ranges[PRIVATE_FILE] = map_range(MAP_PRIVATE, new_file());
    for (int sort = 0; sort < SORTS; sort++) filled(ranges[sort], SIZE / 2);
    // Scans go up from the lowest address, and later mappings lie lower.
    if (strcmp(arguments[1], "unscanned") == 0)
        CHECK(mmap(NULL, 256 * KIB * MIB, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED);
    ready();

    if (strcmp(arguments[1], "numa") == 0) {
        first_touches();
        run_on(1);
        for (double end = seconds() + 10; seconds() < end;) writes_again(SIZE / 4 * 3);
    } else {
        close_pages(SIZE / 2), writes_again(SIZE / 2);
        first_touches();
        // One fault can bring many pages of a file, which only a scan finds.
        pause_for_tracer();
        close_pages(SIZE / 4 * 3), reads_again(SIZE / 4 * 3);
        close_pages(SIZE / 4 * 3), writes_again(SIZE / 4 * 3);
    }
    if (strcmp(arguments[1], "scanned") == 0) leave_and_return(memory_file);
    say("expect first_touches %lu\nexpect reads_again 0\nexpect writes_again 0", SORTS * SIZE / 4);
    done();
}
