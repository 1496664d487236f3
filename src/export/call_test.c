// Shows a fault in the libraries below, by forcing one order of threads. For Linux on x86-64.
//
//     cc reproducer.c -rdynamic -ldl -pthread && ./a.out [PATH...]
//
// Paths replace those of `libraries`, in order. The status is 0 if the fault does not show, 2 if
// nothing was tested, and anything else if it shows.
//
// The threads run one at a time. A *hold* parks one of them just before an instruction of a library,
// with a breakpoint, until the others have finished or blocked. That is only what the kernel's
// scheduler may do at any time. Nothing else in the libraries is changed.
// COMMON

#define ONE_OF(...) {(const int64_t[]){__VA_ARGS__}, COUNT(((const int64_t[]){__VA_ARGS__}))}
#define TEXT(text) (intptr_t)(char[]){text}
#define BUFFER(bytes) (intptr_t)(long double[((bytes) + 15) / 16]){0}

enum { AFTERWARDS = -1, A_HELPER = -1, NOBODY = -2 };

struct values { const int64_t *values; int count; };

struct library {
    const char *path, *build_id;
    int flags;
    void *handle;
    struct link_map *map;
};

// A function, and what it is to return.
struct step {
    int library;
    const char *symbol;
    int is_wide, is_nonzero, is_same;
    struct values expected;
    struct values no_device; // right only if every thread gets one of these
    enum { NO_RANGE, PUSH, POP } range;
    int64_t (*function)(intptr_t, intptr_t, intptr_t, intptr_t, intptr_t, intptr_t, intptr_t, intptr_t);
};

// Threads meet before each round.
struct call {
    int thread, stage, round, step;
    intptr_t arguments[8];
    int64_t result;
};

// Each is set when the one before has caught its thread.
struct hold {
    int thread, library;
    uintptr_t offset;
    int visit;
    const char *place;
    const int *then;      // who goes next; to list a held thread is to release it
    struct operand split; // if the thread is parked between the instruction's read and its write
    uint8_t *address;
    atomic_int go, is_holding;
};

// ---------------------------------------------------------------- The calls

// TABLES

// ---------------------------------------------------------------- Loading

// The loader reads its variables once, so the program starts again with them.
static void set_variables(char **words) {
    if (!variables[0] || getenv("REPRODUCER_HAS_VARIABLES")) return;
    for (int index = 0; variables[index]; index += 2) setenv(variables[index], variables[index + 1], 1);
    setenv("REPRODUCER_HAS_VARIABLES", "1", 1);
    execv("/proc/self/exe", words);
    quit(NOT_TESTED, "cannot start again", "");
}

static void load(int paths, char **path) {
    for (int index = 0; index < COUNT(libraries); index++) {
        struct library *library = &libraries[index];
        if (index < paths) library->path = path[index];
        library->handle = dlopen(library->path, library->flags);
        if (!library->handle) quit(NOT_TESTED, dlerror(), "");
        dlinfo(library->handle, RTLD_DI_LINKMAP, &library->map);
        uintptr_t base;
        if (!find_build(library->build_id, &base) || base != library->map->l_addr)
            quit(NOT_TESTED, library->path, " is another build than the one that this file is for");
    }
    for (struct step *step = steps; step < steps + COUNT(steps); step++) {
        if (!step->symbol) continue;
        *(void **)&step->function = dlsym(libraries[step->library].handle, step->symbol);
        if (!step->function) quit(NOT_TESTED, dlerror(), "");
    }
}

// ---------------------------------------------------------------- Breakpoints

#define SET_ASIDE_SIGNAL (SIGRTMIN + 7)

static struct test_thread {
    pthread_t thread;
    atomic_int tid, round, go;
    _Atomic enum { STARTING, AT_GATE, CALLING, SET_ASIDE, ENDED } position;
    uint8_t *_Atomic wakes_at; // it is to be set aside when it gets there
} test_threads[THREADS];

static struct { uint8_t *address, original; } points[COUNT(holds) + 64];
static atomic_int point_count, awaited, visits;
static __thread struct test_thread *self;
static __thread uint8_t *stepping_over;

// Not through libc, where there may be a breakpoint.
static void futex(atomic_int *word, long operation, long value) {
    register long timeout __asm__("r10") = 0;
    long number = SYS_futex;
    __asm__ volatile("syscall" : "+a"(number) : "D"(word), "S"(operation), "d"(value), "r"(timeout) : "rcx", "r11", "memory");
}

static void wait_for(atomic_int *go) {
    while (!atomic_exchange(go, 0)) futex(go, FUTEX_WAIT_PRIVATE, 0);
}

static void let_go(atomic_int *go) {
    *go = 1;
    futex(go, FUTEX_WAKE_PRIVATE, 1);
}

static int point_at(const uint8_t *address) {
    for (int index = 0; index < point_count; index++)
        if (points[index].address == address) return index;
    return -1;
}

static void add_point(uint8_t *address) {
    if (point_at(address) >= 0) return;
    if (point_count == COUNT(points)) quit(NOT_TESTED, "cannot set so many breakpoints", "");
    make_writable(address);
    points[point_count].address = address;
    points[point_count].original = *address;
    point_count++;
}

static int is_wanted(const uint8_t *address) {
    for (int index = 0; index < THREADS; index++)
        if (test_threads[index].wakes_at == address) return 1;
    return holds[awaited].address == address;
}

static void update_point(uint8_t *address) {
    if (address) *address = is_wanted(address) ? BREAKPOINT : points[point_at(address)].original;
}

static void step_aside(int signal) {
    (void)signal;
    if (self->position != CALLING) return;
    self->position = SET_ASIDE;
    wait_for(&self->go);
}

static void on_trap(int signal, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    (void)info;
    if (stepping_over) {
        registers[REG_EFL] &= ~TRAP_FLAG;
        update_point(stepping_over);
        stepping_over = NULL;
        return;
    }
    uint8_t *here = (uint8_t *)--registers[REG_RIP];
    struct hold *hold = &holds[awaited];
    if (point_at(here) < 0) syscall(SYS_exit_group, FAULT);
    if (self && self->wakes_at == here) {
        self->wakes_at = NULL;
        update_point(here);
        step_aside(signal);
    } else if (hold->address == here && hold->thread == (self ? self - test_threads : A_HELPER) && ++visits == hold->visit) {
        visits = 0;
        hold->is_holding = 1;
        awaited++;
        update_point(here);
        update_point(holds[awaited].address);
        struct old_value old = read_operand(hold->split, registers);
        wait_for(&hold->go);
        put_back(&old);
    } else if (is_wanted(here)) {
        *here = points[point_at(here)].original;
        stepping_over = here;
        registers[REG_EFL] |= TRAP_FLAG;
    }
}

static void set_holds(void) {
    catch_traps(on_trap);
    sigaction(SET_ASIDE_SIGNAL, &(struct sigaction){.sa_handler = step_aside, .sa_flags = SA_RESTART}, NULL);
    for (struct hold *hold = holds; hold->place; hold++) {
        hold->address = (uint8_t *)(libraries[hold->library].map->l_addr + hold->offset);
        add_point(hold->address);
    }
    update_point(holds[0].address);
}

#ifdef MOVES_VARIABLES
// glibc's `setenv` moves the list of variables only now and then. An allocator may give more than
// it is asked for, so here the list gets a mapping of its own, and outgrows that at the last hold.
void *realloc(void *block, size_t size) {
    extern void *__libc_realloc(void *, size_t);
    size_t count = 0;
    if (self && self->position == CALLING && (!block || block == environ)) {
        while (environ && environ[count]) count++;
        if (size == (count + 2) * sizeof *environ) size = (holds[awaited].place ? 33 : 132) << 20;
    }
    return __libc_realloc(block, size);
}
#endif

// ---------------------------------------------------------------- Turns

// Whether every test thread has finished or blocked, and no thread of the libraries' own runs.
static int is_quiet(void) {
    int quiet = 1;
    for (struct test_thread *test_thread = test_threads; test_thread < test_threads + THREADS; test_thread++)
        quiet &= test_thread->position == ENDED || state_of(test_thread->tid).is_blocked;
    int tids[MOST_THREADS];
    for (int index = list_threads(tids); index--;) quiet &= tids[index] == getpid() || !state_of(tids[index]).is_running;
    return quiet;
}

static int has_given_up;

// A thread that spins or sleeps is waited for only so long.
static void settle(void) {
    double give_up = now_ms() + PATIENCE_MS;
    while (!(is_quiet() && is_quiet()) && now_ms() < give_up) pause_briefly();
    for (struct hold *hold = holds; hold->place; hold++) has_given_up |= hold->is_holding && now_ms() >= give_up;
}

static struct hold *hold_of(int thread) {
    for (struct hold *hold = holds; hold->place; hold++)
        if (hold->is_holding && hold->thread == thread) return hold;
    return NULL;
}

// Test threads that wait would otherwise race with the next thread the moment that it woke them. A
// signal could make up for a wake-up that the library has lost, so a blocked one gets a breakpoint.
static void set_waiters_aside(void) {
    for (struct test_thread *test_thread = test_threads; test_thread < test_threads + THREADS; test_thread++) {
        if (test_thread->position != CALLING || hold_of(test_thread - test_threads)) continue;
        struct state state = state_of(test_thread->tid);
        if (state.is_blocked) {
            add_point(state.resumes_at);
            test_thread->wakes_at = state.resumes_at;
            update_point(state.resumes_at);
        } else {
            pthread_kill(test_thread->thread, SET_ASIDE_SIGNAL);
            for (int tries = 0; tries < 5000 && test_thread->position == CALLING; tries++) pause_briefly();
        }
    }
}

static int release(struct hold *hold) {
    if (!hold) return 0;
    set_waiters_aside();
    hold->is_holding = 0;
    let_go(&hold->go);
    return 1;
}

static int release_a_hold(void) {
    struct hold *chosen = NULL;
    for (struct hold *hold = holds; hold->place; hold++)
        if (hold->is_holding && (!chosen || RELEASES_NEWEST)) chosen = hold;
    return release(chosen);
}

// Lets the test thread go if it is at this position, in this round or an earlier one.
static int start(struct test_thread *test_thread, unsigned position, int round) {
    if (test_thread->position != position || test_thread->round > round) return 0;
    set_waiters_aside();
    test_thread->position = CALLING;
    let_go(&test_thread->go);
    return 1;
}

static int start_first(unsigned position, int round) {
    for (int index = 0; index < THREADS; index++)
        if (start(&test_threads[(FIRST_THREAD + index) % THREADS], position, round)) return 1;
    return 0;
}

// Gives the turn to the next listed thread that can take it. The last stays listed until its hold has it.
static int follow_list(int round) {
    static int caught;
    if (caught < awaited) listed = holds[(caught = awaited) - 1].then;
    while (*listed != NOBODY) {
        int thread = *listed;
        int is_awaited = listed[1] == NOBODY && holds[awaited].place && holds[awaited].thread == thread;
        listed += !is_awaited;
        if (release(hold_of(thread))) return 1;
        if (thread != A_HELPER && (start(&test_threads[thread], AT_GATE, round) || start(&test_threads[thread], SET_ASIDE, ROUNDS)))
            return 1;
        if (is_awaited) break;
    }
    return 0;
}

static int last_round_of_stage(int round) {
    int stage = 0, last = round;
    for (struct call *call = calls; call < calls + COUNT(calls); call++)
        if (call->thread != AFTERWARDS && call->round == round) stage = call->stage;
    for (struct call *call = calls; call < calls + COUNT(calls); call++)
        if (call->stage == stage && call->round > last) last = call->round;
    return last;
}

// Whenever nothing moves, makes the first move that it can.
static void direct(void) {
    for (int index = 0; index < THREADS; index++)
        while (test_threads[index].position == STARTING) pause_briefly();
    set_holds();
    for (;;) {
        settle();
        int round = ROUNDS;
        for (struct test_thread *test_thread = test_threads; test_thread < test_threads + THREADS; test_thread++)
            if (test_thread->position != ENDED && test_thread->round < round) round = test_thread->round;
        if (follow_list(round) || start_first(SET_ASIDE, ROUNDS) || start_first(AT_GATE, round) || release_a_hold() ||
            start_first(AT_GATE, last_round_of_stage(round)))
            alarm(HANG_SECONDS + PATIENCE_MS / 1000 + 1);
        else if (round == ROUNDS)
            return;
        else
            pause_briefly();
    }
}

// ---------------------------------------------------------------- A small profiler

#ifdef EXPECTED_TABLES
static const char *const expected_tables[] = EXPECTED_TABLES;
static atomic_int has_table[COUNT(expected_tables)];

// rocprofiler-register looks for a profiler only where it finds this.
void *rocprofiler_configure(void) { return NULL; }

int rocprofiler_set_api_table(const char *name) {
    for (int index = 0; index < COUNT(expected_tables); index++)
        if (!strcmp(name, expected_tables[index])) has_table[index] = 1;
    return 0;
}

static void check_tables(void) {
    int count = 0;
    for (int index = 0; index < COUNT(expected_tables); index++) count += has_table[index];
    if (!count) quit(NOT_TESTED, "the profiler got no table at all; compile with -rdynamic", "");
    for (int index = 0; index < COUNT(expected_tables); index++)
        if (!has_table[index]) quit(FAULT, "FAULT: the profiler never got the table of ", expected_tables[index]);
}
#else
static void check_tables(void) {}
#endif

// ---------------------------------------------------------------- The calls

static pthread_barrier_t barrier;
static atomic_int is_over;

static void make_calls(int thread, int round) {
    for (struct call *call = calls; call < calls + COUNT(calls); call++) {
        if (call->thread != thread || call->round != round) continue;
        intptr_t *a = call->arguments;
        int64_t result = steps[call->step].function(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7]);
        call->result = steps[call->step].is_wide ? result : (int)result;
    }
}

static void *run_thread(void *test_thread) {
    self = test_thread;
    self->tid = syscall(SYS_gettid);
    for (int round = 0; round < ROUNDS; round++) {
        self->round = round;
        self->position = AT_GATE;
        if (TAKES_TURNS) wait_for(&self->go);
        else pthread_barrier_wait(&barrier);
        make_calls(self - test_threads, round);
        uint8_t *unused = atomic_exchange(&self->wakes_at, NULL);
        update_point(unused);
    }
    self->position = ENDED;
    return NULL;
}

static int is_among(struct values list, int64_t result) {
    for (int index = 0; index < list.count; index++)
        if (list.values[index] == result) return 1;
    return 0;
}

// What the push returned that a pop closes; the pop's own result if there is none.
static int64_t pushed_before(const struct call *pop) {
    int depth = 0;
    for (const struct call *call = pop; call-- > calls && call->thread == pop->thread;) {
        const struct step *step = &steps[call->step];
        if (step->library != steps[pop->step].library) continue;
        if (step->range == POP) depth++;
        if (step->range == PUSH && depth-- == 0) return call->result;
    }
    return pop->result;
}

static const char *what_is_wrong(const struct call *call) {
    const struct step *step = &steps[call->step];
    int has_no_device = is_among(step->no_device, call->result);
    for (const struct call *other = calls; other < call; other++) {
        if (other->step != call->step) continue;
        if (has_no_device != is_among(step->no_device, other->result)) return "only some threads found a device";
        if (step->is_same && other->result != call->result) return "another thread got something else";
    }
    if (has_no_device) return NULL;
    if (step->expected.count && !is_among(step->expected, call->result)) return "that was not expected";
    if (step->is_nonzero && !call->result) return "that was not expected";
    if (step->range == POP && pushed_before(call) != call->result) return "its push gave another depth";
    return NULL;
}

static void on_alarm(int signal) {
    static const char message[] = "FAULT: it hangs\n";
    (void)signal, (void)!write(STDERR_FILENO, message, sizeof message - 1);
    _exit(FAULT);
}

static pid_t own_process;

static void on_early_exit(void) {
    if (!is_over && getpid() == own_process) quit(FAULT, "FAULT: a library ended the process", "");
}

// These two run no handler, so they stand in for libc's.
void _exit(int status) {
    on_early_exit();
    for (;;) syscall(SYS_exit_group, status);
}

void _Exit(int status) { _exit(status); }

int main(int count, char **words) {
    set_variables(words);
    signal(SIGALRM, on_alarm);
    alarm(60 + HANG_SECONDS);
    own_process = getpid();
    atexit(on_early_exit);
    at_quick_exit(on_early_exit);
    load(count - 1, words + 1);

    alarm(HANG_SECONDS + 1);
    pthread_barrier_init(&barrier, NULL, THREADS);
    for (struct test_thread *test_thread = test_threads; test_thread < test_threads + THREADS; test_thread++)
        if (pthread_create(&test_thread->thread, NULL, run_thread, test_thread)) quit(NOT_TESTED, "cannot start a thread", "");
    if (TAKES_TURNS) direct();
    for (int index = 0; index < THREADS; index++) pthread_join(test_threads[index].thread, NULL);
    const char *missed = holds[awaited].place;
    uint8_t *last = holds[awaited].address;
    awaited = COUNT(holds) - 1;
    update_point(last);
    make_calls(AFTERWARDS, 0);

    for (const struct call *call = calls; call < calls + COUNT(calls); call++) {
        const char *wrong = what_is_wrong(call);
        if (!wrong) continue;
        fprintf(stderr, "FAULT: %s returned %lld, and ", steps[call->step].symbol, (long long)call->result);
        quit(FAULT, wrong, "");
    }
    check_tables();
    if (missed) quit(NOT_TESTED, "no thread came to the hold at ", missed);
    if (has_given_up) quit(NOT_TESTED, "a hold gave up before the other threads had finished or blocked; raise PATIENCE_MS", "");
    // A damaged heap may show only in the libraries' exit handlers.
    is_over = 1;
    return 0;
}
