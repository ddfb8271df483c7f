// `awkward CASE` does something that probes could disturb, prints a sum that depends on how it went, and then keeps
// ten blocks in `afterwards`, which shows whether tracing has carried on.
#include <dlfcn.h>
#include <execinfo.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/time.h>
#include <ucontext.h>

#include <atomic>
#include <initializer_list>
#include <new>

#include "workload.h"

static std::atomic<long> sum;
static char **arguments;
static const int SCALE = getenv("SLOW_MACHINE") ? 1 : 10;

extern "C" SITE void afterwards() { filled(malloc(3000), 3000); }

static void *busy(void * = nullptr) {
    for (size_t size = 1; size <= 20; size++) {
        char *block = (char *)filled(realloc(filled(calloc(size, 8), size), size * 100), size * 100);
        sum += block[size];
        free(block);
    }
    return nullptr;
}

static void *finish(void * = nullptr) {
    pause_for_tracer();
    for (int block = 0; block < 10; block++) afterwards();
    say("sum %ld", sum.load());
    done();
}

static pthread_t start(void *(*work)(void *)) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 64 * KIB);
    pthread_t thread;
    CHECK(pthread_create(&thread, &attributes, work, nullptr) == 0);
    return thread;
}

static void handle(int number, void (*handler)(int), int flags = 0) {
    struct sigaction action = {};
    action.sa_handler = handler;
    action.sa_flags = flags | SA_RESTART;
    CHECK(sigaction(number, &action, nullptr) == 0);
}

static void every(long microseconds) {
    itimerval timer = {{0, microseconds}, {0, microseconds}};
    CHECK(setitimer(ITIMER_REAL, &timer, nullptr) == 0);
}

static void reap() {
    for (int status; wait(&status) > 0;) sum += status;
}

static void main_thread_ends() {
    start([](void *) { return pause_for_tracer(), busy(), finish(); });
    pthread_exit(nullptr);
}

static void exec_from_a_thread() {
    start([](void *) -> void * { execl(arguments[0], arguments[0], "after_exec", nullptr), _exit(99); });
    for (;;) busy();
}

static void bad_alloc() {
    for (int turn = 0; turn < 100; turn++) {
        sum += keep(operator new(SIZE_MAX / 4, std::nothrow)) == nullptr;
        try {
            keep(operator new(SIZE_MAX / 4));
        } catch (const std::bad_alloc &) {
            sum += 1000;
        }
    }
}

static void handlers_that_allocate() {
    static char second_stack[64 * KIB];
    stack_t stack = {second_stack, 0, sizeof second_stack};
    CHECK(sigaltstack(&stack, nullptr) == 0);
    handle(SIGUSR1, [](int) { busy(); });
    handle(SIGUSR2, [](int) { busy(), raise(SIGUSR1); }, SA_ONSTACK);
    for (int turn = 0; turn < 20 * SCALE; turn++) raise(SIGUSR1), raise(SIGUSR2);
}

// realloc faults as it copies a block, at a point where glibc's lists are whole and one thread takes no lock.
static char *other_stack = (char *)mmap(nullptr, 64 * KIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
static void handler_inside_the_allocator() {
    static char *page;
    stack_t stack = {other_stack, 0, 64 * KIB};
    CHECK(sigaltstack(&stack, nullptr) == 0);
    for (int turn = 0; turn < 4 * SCALE; turn++) {
        handle(SIGSEGV, [](int) { mprotect(page, 4 * KIB, PROT_READ | PROT_WRITE), busy(); }, turn % 2 * SA_ONSTACK);
        char *block = (char *)filled(malloc(16 * KIB), 16 * KIB);
        void *neighbour = keep(malloc(16 * KIB));
        page = (char *)(((uintptr_t)block + 8 * KIB) & -(4 * KIB));
        const long before = sum;
        CHECK(mprotect(page, 4 * KIB, PROT_NONE) == 0);
        free(keep(realloc(block, 64 * KIB))), free(neighbour);
        CHECK(sum > before);
    }
}

// The same from a stack in the program's data, which lies below the handler's.
static void handler_on_a_higher_stack() {
    static ucontext_t caller, callee;
    static char stack[64 * KIB];
    CHECK(stack < other_stack);
    getcontext(&callee);
    callee.uc_stack = {stack, 0, sizeof stack};
    callee.uc_link = &caller;
    makecontext(&callee, handler_inside_the_allocator, 0);
    swapcontext(&caller, &callee);
}

// As a profiler does, it unwinds from wherever it is interrupted, in malloc too.
static void unwinding_in_a_handler() {
    static void *frames[64];
    backtrace(frames, 64);
    handle(SIGALRM, [](int) { CHECK(backtrace(frames, 64) > 0); });
    every(2000 / SCALE);
    for (int turn = 0; turn < 200 * SCALE; turn++) busy();
    every(0);
}

// glibc's free aborts inside realloc, whose return is then never reached.
static void longjmp_out_of_the_allocator() {
    static sigjmp_buf landing;
    alignas(16) static size_t forged[4];
    close(2);
    handle(SIGABRT, [](int) { siglongjmp(landing, 1); });
    for (volatile int turn = 0; turn < 100; turn = turn + 1) {
        if (sigsetjmp(landing, 1) == 0) keep(realloc(keep(&forged[2]), 100));
        else sum++;
    }
}

static void coroutines() {
    static ucontext_t caller, callee;
    static char stack[64 * KIB];
    getcontext(&callee);
    callee.uc_stack = {stack, 0, sizeof stack};
    makecontext(&callee, [] { for (;;) busy(), swapcontext(&callee, &caller); }, 0);
    for (int turn = 0; turn < 20 * SCALE; turn++) swapcontext(&caller, &callee), busy();
}

static void fork_storm() {
    for (int turn = 0; turn < 50 * SCALE; turn++) {
        if (fork() == 0) busy(), _exit(sum % 7);
        if (turn % 25 == 0) reap();
    }
    reap();
}

static void vforks() {
    for (volatile int turn = 0; turn < 10 * SCALE; turn = turn + 1) {
        if (vfork() == 0) turn % 2 ? _exit(3) : (void)execl("/bin/false", "false", nullptr);
        reap(), busy();
    }
}

static void dlclose_and_again() {
    for (int turn = 0; turn < 10 * SCALE; turn++) {
        // The second is an allocator.
        for (const char *path : {getenv("LIBRARY"), getenv("WRAPPER")}) {
            void *library = dlopen(path, RTLD_NOW);
            CHECK(library != nullptr);
            auto allocate = (void *(*)(size_t))dlsym(library, "library_allocate");
            if (allocate) sum += allocate(10) != nullptr;
            CHECK(dlclose(library) == 0);
        }
    }
}

static void thousands_of_threads() {
    static pthread_barrier_t together;
    static pthread_t threads[3000];
    const int count = 300 * SCALE;
    pthread_barrier_init(&together, nullptr, count);
    for (int index = 0; index < count; index++)
        threads[index] = start([](void *) { return pthread_barrier_wait(&together), busy(); });
    for (int index = 0; index < count; index++) pthread_join(threads[index], nullptr);
}

// Any newer system call kills it, such as those that some kinds of probe have a target make.
static void seccomp() {
    sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JGE | BPF_K, 335, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    sock_fprog filter = {4, steps};
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 && prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0);
    busy();
}

// Two threads work until a line comes. Then the allocator's code must be as it was at the start.
static void until_told() {
    static std::atomic<bool> stops;
    const unsigned char *functions[] = {(unsigned char *)malloc, (unsigned char *)free, (unsigned char *)realloc};
    unsigned char code[3][64];
    for (int index = 0; index < 3; index++) memcpy(code[index], functions[index], 64);
    auto work = [](void *) -> void * {
        while (!stops) busy(), usleep(50);
        return nullptr;
    };
    pthread_t threads[] = {start(work), start(work)};
    say("working");
    await_line();
    stops = true;
    for (pthread_t thread : threads) pthread_join(thread, nullptr);
    CHECK(sum % 20 == 0);
    sum = 0;
    for (int index = 0; index < 3; index++) CHECK(memcmp(code[index], functions[index], 64) == 0);
}

int main(int count, char **given) {
    CHECK(count == 2);
    arguments = given;
#define IS(name) (strcmp(given[1], #name) == 0)
    if (IS(after_exec)) sum = 0, finish();
    if (IS(seccomp_before)) seccomp();
    ready();
#define CASE(name) \
    if (IS(name)) name();
    CASE(main_thread_ends) CASE(exec_from_a_thread) CASE(bad_alloc) CASE(handlers_that_allocate)
    CASE(unwinding_in_a_handler) CASE(longjmp_out_of_the_allocator) CASE(coroutines) CASE(fork_storm) CASE(vforks)
    CASE(dlclose_and_again) CASE(thousands_of_threads) CASE(seccomp) CASE(until_told)
    CASE(handler_inside_the_allocator) CASE(handler_on_a_higher_stack)
    busy(), finish();
}
