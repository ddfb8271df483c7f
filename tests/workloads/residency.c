// Every way for memory to become resident or to stop being so. Each is applied to a range of a mapping that was
// made before the trace (older_*), and to one that its site maps (new_*). The argument is a file to map.
#include "workload.h"

#define SIZE (8 * MIB)
enum { POPULATE_WRITE = 23, COLLAPSE = 25 };

static int zeros;

#define INLINE static inline __attribute__((always_inline))

// The margins stay out of the neighbours' huge pages.
INLINE char *map_range(void) {
    char *whole = map_anonymous(SIZE + 2 * MIB, 0), *start = huge_aligned(whole);
    mprotect(whole, start - whole, PROT_NONE);
    mprotect(start + SIZE, whole + 2 * MIB - start, PROT_NONE);
    return start;
}

INLINE size_t writes(char *start) { return filled(start, SIZE / 2), SIZE / 2; }
INLINE size_t kernel_writes(char *start) { CHECK(read(zeros, start, SIZE / 2) == SIZE / 2); return SIZE / 2; }
INLINE size_t locks(char *start) { CHECK(mlock(start, SIZE / 4) == 0); return SIZE / 4; }
// Kernels before 5.14 refuse this, and those before 6.1 the collapse.
INLINE size_t populates(char *start) { return madvise(start, SIZE, POPULATE_WRITE), resident(start, SIZE); }
INLINE size_t discards(char *start) { CHECK(madvise(filled(start, SIZE), SIZE / 4, MADV_DONTNEED) == 0); return SIZE / 4 * 3; }
INLINE size_t frees_lazily(char *start) { CHECK(madvise(filled(start, SIZE), SIZE, MADV_FREE) == 0); return SIZE; }

INLINE size_t reads(char *start) {
    for (size_t offset = 0; offset < SIZE; offset += PAGE) CHECK(((volatile char *)start)[offset] == 0);
    return 0;
}

INLINE size_t reads_huge(char *start) { return madvise(start, SIZE, MADV_HUGEPAGE), reads(start); }
INLINE size_t reads_then_writes(char *start) { return reads(start), writes(start); }

INLINE size_t huge_pages(char *start) {
    madvise(start, SIZE, MADV_HUGEPAGE);
    start[0] = start[4 * MIB] = 1;
    return resident(keep(start), SIZE);
}

INLINE size_t collapses(char *start) {
    start[0] = 1;
    madvise(start, SIZE, MADV_HUGEPAGE);
    madvise(keep(start), 2 * MIB, COLLAPSE);
    return resident(start, SIZE);
}

#define WAYS(X) \
    X(writes) X(kernel_writes) X(locks) X(populates) X(discards) X(frees_lazily) X(reads) X(reads_huge) \
    X(reads_then_writes) X(huge_pages) X(collapses)

#define DEFINE(way)                                                                                   \
    static char *way##_range;                                                                         \
    SITE void older_##way(void) { say("expect older_" #way " %zu", way(way##_range)); keep(NULL); }   \
    SITE void new_##way(void) {                                                                       \
        say("expect new_" #way " %zu", way(map_range()));                                        \
        keep(NULL);                                                                                   \
    }
WAYS(DEFINE)

SITE void new_populated(void) {
    keep(map_anonymous(SIZE, MAP_POPULATE));
    say("expect new_populated %lu", SIZE);
}

SITE void new_file(int file) {
    size_t size = lseek(file, 0, SEEK_END) / (64 * KIB) * (64 * KIB);
    volatile char *start = mmap(NULL, size, PROT_READ, MAP_PRIVATE, file, 0);
    CHECK(start != MAP_FAILED);
    for (size_t offset = 0; offset < size; offset += PAGE) (void)start[offset];
    say("expect new_file %zu", size);
}

SITE void new_shared(void) {
    filled(mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0), SIZE / 2);
    say("expect new_shared %lu", SIZE / 2);
}

SITE void new_half_used_block(void) {
    filled(huge_aligned(keep(malloc(SIZE + 2 * MIB))), SIZE / 2);
    say("expect new_half_used_block %lu", SIZE / 2);
}

int main(int count, char **arguments) {
    CHECK(count == 2 && (zeros = open("/dev/zero", O_RDONLY)) >= 0);
#define PREPARE(way) way##_range = map_range();
    WAYS(PREPARE)
    ready();
#define RUN(way) older_##way(), new_##way();
    WAYS(RUN)
    new_populated(), new_file(open(arguments[1], O_RDONLY)), new_shared(), new_half_used_block();
    done();
}
