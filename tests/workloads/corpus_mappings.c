// Kinds of growth that no unfreed malloc explains. LIBRARY names a library to load, and SHM_DIR a folder in tmpfs.
#include <dlfcn.h>

#include "corpus.h"

static char *pool;
static void *(*library_map)(size_t);

static void hold(void *start, size_t size, size_t resident_size) {
    if (is_control) CHECK(munmap(start, size) == 0);
    expected += resident_size;
}

static void load_library(void) {
    library_map = (void *(*)(size_t))dlsym(dlopen(getenv("LIBRARY"), RTLD_NOW), "library_map");
    CHECK(library_map != NULL);
}

static void from_a_library(size_t tick) {
    if (tick % 2 == 0) hold(library_map(64 * KIB), 64 * KIB, 64 * KIB);
}

SITE void populated(size_t tick) {
    if (tick % 8 == 0) hold(map_anonymous(512 * KIB, MAP_POPULATE), 512 * KIB, 512 * KIB);
}

// One byte makes two megabytes resident.
SITE void sparse_huge_pages(size_t tick) {
    if (tick % 16 != 0) return;
    char *start = map_anonymous(8 * MIB, 0);
    madvise(start, 8 * MIB, MADV_HUGEPAGE);
    filled(huge_aligned(start), 64 * KIB);
    hold(start, 8 * MIB, resident(start, 8 * MIB));
}

SITE void reservation(size_t tick) {
    if (tick % 16 == 0) hold(map_anonymous(256 * MIB, MAP_NORESERVE), 256 * MIB, 0);
}

SITE void lazily_freed(size_t tick) {
    if (tick % 4 != 0) return;
    char *start = filled(map_anonymous(256 * KIB, 0), 256 * KIB);
    CHECK(madvise(start, 256 * KIB, is_control ? MADV_DONTNEED : MADV_FREE) == 0);
    expected += 256 * KIB;
}

static void *use_stack(void *stack) {
    char frame[100 * KIB];
    filled(frame, sizeof frame);
    pthread_attr_t attributes;
    size_t size;
    pthread_getattr_np(pthread_self(), &attributes);
    pthread_attr_getstack(&attributes, stack, &size);
    pthread_attr_destroy(&attributes);
    return NULL;
}

SITE void unjoined_threads(size_t tick) {
    static void *volatile stack;
    static size_t stack_size = 512 * KIB;
    // The last thread has ended by now, and its stack is as resident as it will stay.
    if (tick % 8 == 7 && !is_control && stack) expected += resident(stack, stack_size);
    if (tick % 8 != 0) return;
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, stack_size);
    CHECK(pthread_create(&thread, &attributes, use_stack, (void *)&stack) == 0);
    if (is_control) pthread_join(thread, NULL);
}

static void reserve_pool(void) {
    pool = map_anonymous(ticks * 64 * KIB, 0);
    madvise(pool, ticks * 64 * KIB, MADV_NOHUGEPAGE);
}

SITE void older_pool(size_t tick) {
    filled(pool + (is_control ? 0 : tick * 64 * KIB), 64 * KIB);
    expected += 64 * KIB;
}

SITE void shm_files(size_t tick) {
    if (tick % 8 != 0) return;
    char path[200];
    snprintf(path, sizeof path, "%s/%d-%zu", getenv("SHM_DIR"), getpid(), tick);
    const uint64_t how[] = {O_RDWR | O_CREAT, 0600, 0};
    int file = tick % 24 == 0 ? syscall(SYS_openat2, AT_FDCWD, path, how, sizeof how) : open(path, how[0], how[1]);
    CHECK(file >= 0 && ftruncate(file, 256 * KIB) == 0);
    CHECK(munmap(filled(mmap(NULL, 256 * KIB, PROT_WRITE, MAP_SHARED, file, 0), 256 * KIB), 256 * KIB) == 0);
    close(file);
    // Every other file gets its final name once it is written.
    if (tick % 16 == 0) {
        char draft[sizeof path];
        strcpy(draft, path);
        CHECK(rename(draft, strcat(path, ".done")) == 0);
    }
    if (is_control) unlink(path);
    expected += 256 * KIB;
}

SITE void open_memfds(size_t tick) {
    if (tick % 8 != 0) return;
    int file = memfd_create("buffer", 0);
    CHECK(fallocate(file, 0, 0, 256 * KIB) == 0);
    if (!is_control) CHECK(dup(file) >= 0);
    close(file);
    expected += 256 * KIB;
}

static void fill_pool(void) {
    reserve_pool();
    filled(pool, ticks * 64 * KIB);
}

SITE void in_worker(size_t tick) {
    for (volatile char *page = pool + tick * 64 * KIB; page < pool + (tick + 1) * 64 * KIB; page += PAGE)
        if (*page == 1 && !is_control) *page = 2;
}

// The workers' RSS stays as it is, while each comes to have its own copy of the data.
static void copy_on_write(size_t tick) {
    for (int worker = 0; worker < 2 && tick == 0; worker++) {
        if (fork() != 0) continue;
        run_ticks(in_worker);
        while (await_line()) {}
        _exit(0);
    }
    expected += 64 * KIB;
}

int main(int count, char **arguments) {
    static const struct scenario scenarios[] = {
        {"from_a_library", load_library, from_a_library, "library_map"},
        {"populated", NULL, populated, "populated"},
        {"sparse_huge_pages", NULL, sparse_huge_pages, "sparse_huge_pages"},
        {"reservation", NULL, reservation, "reservation"},
        {"lazily_freed", NULL, lazily_freed, "lazily_freed"},
        {"unjoined_threads", NULL, unjoined_threads, "unjoined_threads"},
        {"older_pool", reserve_pool, older_pool, "older_pool"},
        {"shm_files", NULL, shm_files, "shm_files"},
        {"open_memfds", NULL, open_memfds, "open_memfds"},
        {"copy_on_write", fill_pool, copy_on_write, "in_worker"},
    };
    CHECK(count > 1);
    return run(scenarios, sizeof scenarios / sizeof *scenarios, arguments);
}
