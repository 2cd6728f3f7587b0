// Stands in for a card. It takes orders on its input, and answers some on its output.
//
// Each thread of a block is a CPU thread in user space, with a stack of its own, and runs until its next barrier. They go
// upwards in one block and downwards in the next, so that a barrier that is missing shows as a wrong result.

#include <dlfcn.h>
#include <ucontext.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

enum Order : uint64_t { ALLOCATE, FREE, UPLOAD, DOWNLOAD, LOAD, LAUNCH, WAIT };
struct Header { Order order; uint64_t first, second, payload_bytes; };
struct Index { unsigned x, y, z; };
struct alignas(16) Launch { uint64_t bindings[10]; unsigned params[28]; Index blocks; };
struct Thread { void* place[5]; bool has_started, is_done; };

constexpr size_t STACK_BYTES = 256 << 10;

Index threadIdx, blockIdx;
static Launch launch;
static void (*kernel)(const Launch*);
static Thread scheduler, threads[1024];

static void require(bool holds, const char* fault) {
    if (!holds) fputs(fault, stderr), exit(1);
}

// The sanitizer would take these jumps for exceptions. They cost no system call, as `swapcontext` does.
#define UNWATCHED __attribute__((noinline, no_sanitize("address")))

UNWATCHED static void resume(Thread& thread) { __builtin_longjmp(thread.place, 1); }

UNWATCHED void __syncthreads() {
    if (!__builtin_setjmp(threads[threadIdx.x].place)) resume(scheduler);
}

static void live() {
    for (;;) {
        kernel(&launch);
        threads[threadIdx.x].is_done = true;
        __syncthreads();
    }
}

UNWATCHED static void start() {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {malloc(STACK_BYTES), 0, STACK_BYTES};
    makecontext(&context, live, 0);
    threads[threadIdx.x].has_started = true;
    setcontext(&context);
}

UNWATCHED static void take_turn() {
    if (!__builtin_setjmp(scheduler.place)) threads[threadIdx.x].has_started ? resume(threads[threadIdx.x]) : start();
}

static void run_block(unsigned count) {
    static bool goes_down;
    goes_down = !goes_down;
    for (unsigned done = 0; done < count;) {
        for (unsigned turn = 0; turn < count; turn++) {
            threadIdx.x = goes_down ? count - 1 - turn : turn;
            threads[threadIdx.x].is_done = false;
            take_turn();
            done += threads[threadIdx.x].is_done;
        }
        require(done == 0 || done == count, "only some threads reached a barrier");
    }
}

static void receive(void* place, size_t bytes) { require(fread(place, 1, bytes, stdin) == bytes, "the input was cut off"); }

static void send(const void* place, size_t bytes) {
    fwrite(place, 1, bytes, stdout);
    fflush(stdout);
}

static void send(const void* handle) { send(&handle, sizeof handle); }

int main() {
    for (Header header; fread(&header, sizeof header, 1, stdin);) {
        void* const place = (void*)header.first;
        switch (header.order) {
        case ALLOCATE: send(calloc(header.first, 1)); break;
        case FREE: free(place); break;
        case UPLOAD: receive(place, header.payload_bytes); break;
        case DOWNLOAD: send(place, header.second); break;
        case WAIT: send(nullptr); break;
        case LOAD: {
            std::string path(header.payload_bytes, 0);
            receive(path.data(), path.size());
            void* const library = dlopen(path.c_str(), RTLD_NOW);
            require(library, dlerror());
            send(dlsym(library, "enter"));
            break;
        }
        case LAUNCH:
            receive(&launch, header.payload_bytes);
            kernel = (decltype(kernel))place;
            for (blockIdx.z = 0; blockIdx.z < launch.blocks.z; blockIdx.z++)
                for (blockIdx.y = 0; blockIdx.y < launch.blocks.y; blockIdx.y++)
                    for (blockIdx.x = 0; blockIdx.x < launch.blocks.x; blockIdx.x++) run_block(header.second);
        }
    }
}
