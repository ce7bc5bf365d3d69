// What team.c needs of the system: locks, a condition, a clock and threads. It is put before that file's text.

#include <stdint.h>

enum { STACK_BYTES = 8 << 20 };

static void work(intptr_t member);
static void forget_team(void);

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

typedef SRWLOCK mutex;
typedef CONDITION_VARIABLE condition;
#define UNLOCKED SRWLOCK_INIT
#define UNAWAITED CONDITION_VARIABLE_INIT
#define lock AcquireSRWLockExclusive
#define try_lock TryAcquireSRWLockExclusive
#define unlock ReleaseSRWLockExclusive
#define await(bell, held) SleepConditionVariableSRW(bell, held, INFINITE, 0)
#define wake_all WakeAllConditionVariable
#define give_way SwitchToThread

static int64_t nanoseconds(void) {
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&rate);
    return ticks.QuadPart * (1e9 / rate.QuadPart);
}

static DWORD WINAPI worker_main(void *member) {
    work((intptr_t)member);
    return 0;
}

static int start_worker(intptr_t member) {
    HANDLE worker = CreateThread(0, STACK_BYTES, worker_main, (void *)member, STACK_SIZE_PARAM_IS_A_RESERVATION, 0);
    if (worker) CloseHandle(worker);
    return worker != 0;
}

#else
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>

typedef pthread_mutex_t mutex;
typedef pthread_cond_t condition;
#define UNLOCKED PTHREAD_MUTEX_INITIALIZER
#define UNAWAITED PTHREAD_COND_INITIALIZER
#define lock pthread_mutex_lock
#define try_lock(wanted) (pthread_mutex_trylock(wanted) == 0)
#define unlock pthread_mutex_unlock
#define await pthread_cond_wait
#define wake_all pthread_cond_broadcast
#define give_way sched_yield

static int64_t nanoseconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static void *worker_main(void *member) {
    work((intptr_t)member);
    return 0;
}

static int start_worker(intptr_t member) {
    pthread_t worker;
    pthread_attr_t options;
    sigset_t all, before;
    pthread_attr_init(&options);
    pthread_attr_setstacksize(&options, STACK_BYTES);
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);  // signals are for Python's threads
    int failure = pthread_create(&worker, &options, worker_main, (void *)member);
    pthread_sigmask(SIG_SETMASK, &before, 0);
    pthread_attr_destroy(&options);
    return !failure;
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(0, 0, forget_team); }
#endif

