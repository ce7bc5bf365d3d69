// CUDA's threads, warps and tensor cores on one core of the host, from the PTX manual's account of each instruction.
//
// Each thread of a block is a coroutine. A warp runs on by itself until the block's next barrier, so a missing barrier
// gives wrong values. Shared memory starts as junk, and a misaligned vector or matrix stops the process.
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <initializer_list>
#include <sys/mman.h>
#include <ucontext.h>
using namespace std;

typedef unsigned char u8; typedef unsigned short u16; typedef unsigned int u32; typedef unsigned long long u64;
typedef signed char i8; typedef short i16; typedef int i32; typedef long long i64;

#define FUNCTION static inline
#define GLOBAL
#define I64 "%lld"
#define SWAP_IF_32 __sync_val_compare_and_swap
#define SWAP_IF_64 __sync_val_compare_and_swap
#define LOCAL
#define SHARED
#define BARRIER wait_at(AT_BARRIER)
#define UNROLL
#define HAS_TENSOR_CORES

enum { THREADS = 256, WARP = 32, STACK = 1 << 16, MOST_SHARED = 227 << 10 };
enum State { RUNNING, AT_WARP, AT_BARRIER, DONE };
static u32 block_id, thread_id;
static State states[THREADS];
static ucontext_t scheduler, contexts[THREADS];
static void *resumed[THREADS][5], *returned[5];
static void (*body)();
static i64 *scratch;
static u64 offered[2][WARP][6];
static int rounds[THREADS];

FUNCTION float as_float(u32 bits) { float x; memcpy(&x, &bits, 4); return x; }
FUNCTION u32 as_uint(float x) { u32 bits; memcpy(&bits, &x, 4); return bits; }
FUNCTION u64 mul_hi(u64 a, u64 b) { return (unsigned __int128)a * b >> 64; }
FUNCTION float from_float16(u32 bits);
FUNCTION float from_bfloat16(u32 bits);
FUNCTION u32 to_bfloat16(float x);
FUNCTION u32 pack_bfloat16(float low, float high) { return to_bfloat16(low) | to_bfloat16(high) << 16; }

static void require(bool condition, const char *fault) {
    if (!condition) fprintf(stderr, "emulated CUDA: %s\n", fault), abort();
}

// These jumps save no signal mask, and so are many times faster than `swapcontext`.
static __attribute__((noinline)) void jump(void **to) { __builtin_longjmp(to, 1); }

static __attribute__((noinline)) void wait_at(State state) {
    states[thread_id] = state;
    if (!__builtin_setjmp(resumed[thread_id])) jump(returned);
}

static void serve() {
    for (;;) body(), wait_at(DONE);
}

static __attribute__((noinline)) void resume() {
    static bool has_started[THREADS];
    static char stacks[THREADS][STACK];
    if (__builtin_setjmp(returned)) return;
    if (has_started[thread_id]) jump(resumed[thread_id]);
    ucontext_t *context = &contexts[thread_id];
    has_started[thread_id] = true, getcontext(context);
    context->uc_stack = {stacks[thread_id], 0, STACK};
    makecontext(context, serve, 0), swapcontext(&scheduler, context);
}

// Shared memory ends at a page that cannot be touched. Blocks take turns at running their warps backwards.
static void run_grid(u32 blocks, u64 shared_bytes, void (*kernel)()) {
    static char *pages = (char *)mmap(0, 1 << 20, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(pages, 1 << 18, PROT_READ | PROT_WRITE);
    require(shared_bytes <= MOST_SHARED, "too much shared memory");
    shared_bytes = (shared_bytes + 15) / 16 * 16;
    body = kernel, scratch = (i64 *)(pages + (1 << 18) - shared_bytes);
    for (block_id = 0; block_id < blocks; block_id++) {
        memset(scratch, 0xff, shared_bytes);
        do {
            for (u32 n = 0; n < THREADS / WARP; n++) {
                const u32 first = WARP * (block_id % 2 ? THREADS / WARP - 1 - n : n);
                do {
                    for (thread_id = first; thread_id < first + WARP; thread_id++) resume();
                    for (u32 lane = 1; lane < WARP; lane++) require(states[first + lane] == states[first], "a warp diverged");
                } while (states[first] == AT_WARP);
            }
            for (u32 n = 1; n < THREADS; n++) require(states[n] == states[0], "not every thread reached a barrier");
        } while (states[0] != DONE);
    }
}

// Gives what each lane of the warp has offered.
static u64 (*share(u64 a, u64 b = 0, u64 c = 0, u64 d = 0, u64 e = 0, u64 f = 0))[6] {
    u64 (*all)[6] = offered[rounds[thread_id]++ % 2];
    const u64 own[6] = {a, b, c, d, e, f};
    memcpy(all[thread_id % WARP], own, sizeof own);
    wait_at(AT_WARP);
    return all;
}

template <typename T> T EXCHANGE(T value, int distance) {
    u64 bits = 0;
    memcpy(&bits, &value, sizeof value);
    memcpy(&value, share(bits)[thread_id % WARP ^ distance], sizeof value);
    return value;
}

FUNCTION float as_tf32(float x) { return x != x ? x : as_float((as_uint(x) + 0x1000) & 0xffffe000); }

// Registers 0 to 3 hold the left operand's upper and lower rows for each half of the depth, and 4 and 5 the right's.
template <typename Part> void multiply(float *upper, float *lower, u64 (*all)[6], int parts, Part part) {
    const u32 quad = thread_id / 4 % 8, member = thread_id % 4;
    for (int half = 0; half < 2; half++) for (int x = 0; x < 2; x++) {
        float &total = (half ? lower : upper)[x];
        double sum = total;
        for (int peer = 0; peer < 4; peer++) for (int deep = 0; deep < 2; deep++) for (int n = 0; n < parts; n++)
            sum += (double)part(all[4 * quad + peer][half + 2 * deep], n) * part(all[4 * (2 * member + x) + peer][4 + deep], n);
        total = sum;
        if (fabs(total) > fabs(sum) && isfinite(total)) total = nextafterf(total, 0);  // a tensor core truncates
    }
}

FUNCTION void multiply_16x8x8(float *upper, float *lower, const float *a, const float *b, const float *column) {
    auto all = share(as_uint(a[0]), as_uint(b[0]), as_uint(a[1]), as_uint(b[1]), as_uint(column[0]), as_uint(column[1]));
    multiply(upper, lower, all, 1, [](u32 bits, int) { return as_float(bits & 0xffffe000); });
}

#define DEFINE_MULTIPLY(dtype) \
    FUNCTION void multiply_16x8x16_##dtype(float *upper, float *lower, const u32 *a, const u32 *b, const u32 *column) { \
        auto all = share(a[0], b[0], a[1], b[1], column[0], column[1]); \
        multiply(upper, lower, all, 2, [](u32 bits, int n) { return from_##dtype(bits >> 16 * n & 0xffff); }); \
    }
DEFINE_MULTIPLY(float16)
DEFINE_MULTIPLY(bfloat16)

static void load_matrices(const u16 *row, initializer_list<u32 *> to, bool transposed) {
    require((u64)row % 16 == 0, "ldmatrix was given a misaligned row");
    auto all = share((u64)row);
    const u32 quad = thread_id / 4 % 8, member = thread_id % 4;
    for (int n = 0; n < to.size(); n++) {
        auto at = [&](u32 x) { return transposed ? ((u16 *)all[8 * n + x][0])[quad] : ((u16 *)all[8 * n + quad][0])[x]; };
        *to.begin()[n] = at(2 * member) | (u32)at(2 * member + 1) << 16;
    }
}
#define load_2_matrices(row, ...) load_matrices(row, {__VA_ARGS__}, false)
#define load_4_matrices load_2_matrices
#define load_2_matrices_transposed(row, ...) load_matrices(row, {__VA_ARGS__}, true)
#define load_4_matrices_transposed load_2_matrices_transposed
