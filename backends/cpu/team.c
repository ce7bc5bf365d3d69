// Replays a list of kernels on one team of threads, which come from threads.h.
//
// A kernel's blocks are claimed one by one, so the caller never waits for a thread that has not started,
// and results do not depend on who ran what. OpenMP is not used: its spinning threads fight OpenBLAS's,
// it hangs after a fork, and not every compiler has it.

#include <stdatomic.h>

enum { BLOCK_BITS = 12, SPIN_NANOSECONDS = 200000 };

struct step { void (*kernel)(int64_t block, void *const *pointers); void **pointers; int64_t blocks; };
struct patch { char **pointer; int64_t position, byte_offset; };
struct plan { struct step *steps; int64_t step_count; struct patch *patches; int64_t patch_count; int32_t *fault; };

static mutex in_use = UNLOCKED, bed = UNLOCKED;
static condition alarm_bell = UNAWAITED;
static const struct step *current;
static int workers;
static _Atomic int team_size, sleepers;
// A turn's number and its count of blocks in one word, so that a late worker cannot mix two turns.
static _Alignas(64) _Atomic uint64_t ticket;
static _Alignas(64) _Atomic int64_t unfinished;
static _Alignas(64) _Atomic uint64_t claimed[1 << BLOCK_BITS];

#if defined(__x86_64__)
#define RELAX() __builtin_ia32_pause()
#define GET_MODE() __builtin_ia32_stmxcsr()
#define SET_MODE(mode) __builtin_ia32_ldmxcsr(mode)
#else
#define RELAX() ((void)0)
#define GET_MODE() 0
#define SET_MODE(mode) ((void)(mode))
#endif
#define FLUSH_TO_ZERO 0x8000  // on x86 a denormal result can cost a hundred cycles, and decayed optimizer state is full of them

// Each thread starts at its own share, which it had in the last kernel too, and then helps from the far end.
static void take_blocks(uint64_t turn, int member) {
    int64_t blocks = turn & ((1 << BLOCK_BITS) - 1), size = atomic_load(&team_size);
    if (member >= size) return;
    int64_t first = (blocks * member + size - 1) / size, own = (blocks * (member + 1) + size - 1) / size - first;
    for (int64_t n = 0; n < blocks; n++) {
        int64_t block = (n < own ? first + n : first + blocks - 1 - (n - own)) % blocks;
        uint64_t last = atomic_load_explicit(&claimed[block], memory_order_relaxed);
        if (last < turn && atomic_compare_exchange_strong(&claimed[block], &last, turn)) {
            current->kernel(block, current->pointers);
            atomic_fetch_sub(&unfinished, 1);
        }
    }
}

static uint64_t next_turn(uint64_t seen, int member) {
    for (int64_t start = nanoseconds(); member < atomic_load(&team_size) && nanoseconds() - start < SPIN_NANOSECONDS;) {
        for (int spin = 0; spin < 64; spin++) {
            if (atomic_load(&ticket) != seen) return atomic_load(&ticket);
            RELAX();
        }
    }
    lock(&bed);
    atomic_fetch_add(&sleepers, 1);
    while (atomic_load(&ticket) == seen) await(&alarm_bell, &bed);
    atomic_fetch_sub(&sleepers, 1);
    unlock(&bed);
    return atomic_load(&ticket);
}

static void work(intptr_t member) {
    SET_MODE(GET_MODE() | FLUSH_TO_ZERO);
    for (uint64_t turn = 0;;) take_blocks(turn = next_turn(turn, member), member);
}

// A forked child has none of the workers, and one of them may have held a lock.
static void forget_team(void) {
    workers = 0;
    sleepers = 0;
    in_use = bed = (mutex)UNLOCKED;
    alarm_bell = (condition)UNAWAITED;
    ticket = ((ticket >> BLOCK_BITS) + 1) << BLOCK_BITS;  // a turn with no blocks
}

static void share(const struct step *step) {
    uint64_t turn = ((atomic_load(&ticket) >> BLOCK_BITS) + 1) << BLOCK_BITS | step->blocks;
    current = step;
    atomic_store(&unfinished, step->blocks);
    atomic_store(&ticket, turn);
    if (atomic_load(&sleepers)) {
        lock(&bed);
        wake_all(&alarm_bell);
        unlock(&bed);
    }
    take_blocks(turn, 0);
    for (int spin = 1; atomic_load(&unfinished); spin++) {
        if (spin % 4096) RELAX(); else give_way();
    }
}

// `arrays` are Python's NumPy objects, whose data pointer lies `header` bytes in. Returns the fault, and clears it.
int32_t replay(const struct plan *plan, char *const *arrays, int header, int threads) {
    for (const struct patch *patch = plan->patches; patch < plan->patches + plan->patch_count; patch++)
        *patch->pointer = *(char **)(arrays[patch->position] + header) + patch->byte_offset;
    int has_team = threads > 1 && try_lock(&in_use);  // if another thread has it, work alone
    if (has_team) {
        while (workers + 1 < threads && start_worker(workers + 1)) workers++;
        atomic_store(&team_size, threads);
    }
    unsigned mode = GET_MODE();
    SET_MODE(mode | FLUSH_TO_ZERO);
    for (const struct step *step = plan->steps; step < plan->steps + plan->step_count && !*plan->fault; step++) {
        if (has_team && step->blocks > 1 && step->blocks < 1 << BLOCK_BITS) share(step);
        else for (int64_t block = 0; block < step->blocks; block++) step->kernel(block, step->pointers);
    }
    SET_MODE(mode);
    if (has_team) unlock(&in_use);
    int32_t fault = *plan->fault;
    *plan->fault = 0;
    return fault;
}
