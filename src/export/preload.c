// Forces one order of threads in a program that it is preloaded into. For Linux on x86-64.
// reproduce.sh compiles it, runs the program, and says whether the fault has shown.
//
// A *hold* parks a thread just before an instruction, with a breakpoint, until the others have
// finished or blocked. That is only what the kernel's scheduler may do at any time. A thread that
// comes too early waits at an *entrance* in the same way. Nothing else in the program is changed.
// COMMON

struct place {
    enum { ENTRANCE, HOLD, OTHER_SIDE } kind;
    int hold;
    const char *build_id;
    uintptr_t offset;
    uint8_t *address, original;
};

// Each is set when the one before has caught its thread. `main.2` is the second thread that the main one started.
struct hold {
    const char *thread, *place;
    int visit;
    const char *const *then; // who goes next; to list a held thread is to release it
    struct operand split;
    int has_met; // another thread has come to its other side
};

// ---------------------------------------------------------------- The schedule

// TABLES

// ---------------------------------------------------------------- Turns

#define PER_THREAD static __thread __attribute__((tls_model("initial-exec")))

PER_THREAD char name[64] = "main";
PER_THREAD int births, has_entered, counted_hold, visits;
PER_THREAD uint8_t *stepping_over;

// In the order in which they came.
static struct waiter { int tid; const char *name; struct hold *hold; } waiters[MOST_THREADS];
static int waiter_count, turn, awaited, has_begun, is_exiting;
static atomic_flag is_locked;

static void lock(void) {
    while (atomic_flag_test_and_set(&is_locked)) sched_yield();
}

static void unlock(void) { atomic_flag_clear(&is_locked); }

static void tell_script(const char *line) {
    int log = open(getenv("REPRODUCER_LOG") ?: "/dev/stderr", O_WRONLY | O_APPEND | O_CLOEXEC);
    (void)!write(log, line, strlen(line));
    close(log);
}

static int answers_to(const char *own, const char *wanted) {
    int is_main = !strcmp(own, "main");
    return !strcmp(own, wanted) || !strcmp(wanted, "any") || !strcmp(wanted, is_main ? "any-main" : "any-worker");
}

static int waiter_with(int tid) {
    for (int index = 0; index < waiter_count; index++)
        if (waiters[index].tid == tid) return index;
    return -1;
}

static int is_at_work(int tid, int counts_limits) {
    if (!tid || waiter_with(tid) >= 0) return 0;
    struct state state = state_of(tid);
    return state.is_running || state.is_asleep || (counts_limits && state.has_time_limit);
}

// A wait with a time limit may be an idle helper's, or may end in what a hold is waiting for.
static int is_quiet(int counts_limits) {
    static int tids[MOST_THREADS];
    for (int index = list_threads(tids); index--;)
        if (is_at_work(tids[index], counts_limits)) return 0;
    return 1;
}

// The listed thread, else one at an entrance, else a held one. -1 while others have yet to come or to finish.
static int next_waiter(void) {
    if (is_exiting) return 0;
    if (is_at_work(turn, 0)) return -1;
    for (int index = 0; *listed && index < waiter_count; index++)
        if (waiters[index].hold ? !strcmp(waiters[index].name, *listed) : answers_to(waiters[index].name, *listed)) {
            listed++;
            return index;
        }
    for (int index = 0; index < waiter_count; index++)
        if (!waiters[index].hold) return (!*listed && awaited) || (is_quiet(0) && is_quiet(0)) ? index : -1;
    int index = RELEASES_NEWEST ? waiter_count - 1 : 0, counts_limits = !waiters[index].hold->has_met;
    return is_quiet(counts_limits) && is_quiet(counts_limits) ? index : -1;
}

// Is called with the lock. The longest waiter looks after all of them.
static void wait_for_turn(struct hold *hold) {
    int tid = syscall(SYS_gettid);
    waiters[waiter_count++] = (struct waiter){tid, name, hold};
    for (double give_up = now_ms() + PATIENCE_MS; waiter_with(tid) >= 0;) {
        int next = now_ms() > give_up ? waiter_with(tid) : waiter_with(tid) == 0 ? next_waiter() : -1;
        if (hold && !hold->has_met && now_ms() > give_up) tell_script("gave up\n");
        if (next >= 0) {
            turn = waiters[next].tid;
            memmove(&waiters[next], &waiters[next + 1], (--waiter_count - next) * sizeof *waiters);
        }
        unlock();
        if (next < 0) pause_briefly();
        lock();
    }
}

// ---------------------------------------------------------------- Breakpoints

static int is_wanted(const struct place *place) {
    if (place->kind == ENTRANCE) return holds[awaited].thread || waiter_count || !awaited;
    return place->kind == HOLD ? place->hold == awaited : place->hold == awaited - 1 && !holds[place->hold].has_met;
}

static void update_points(void) {
    for (struct place *place = places; place->build_id; place++) {
        if (!place->address) continue;
        int wanted = 0;
        for (struct place *other = places; other->build_id; other++) wanted |= other->address == place->address && is_wanted(other);
        *place->address = wanted ? BREAKPOINT : place->original;
    }
}

static struct place *place_at(const uint8_t *address) {
    for (struct place *place = places; place->build_id; place++)
        if (place->address == address) return place;
    return NULL;
}

// A library that is known by a hash of its code no longer has that once it has breakpoints.
static void find_places(void) {
    uintptr_t bases[COUNT(places)];
    int are_loaded[COUNT(places)];
    for (int index = 0; places[index].build_id; index++) are_loaded[index] = find_build(places[index].build_id, &bases[index]);
    lock();
    for (int index = 0; places[index].build_id; index++) {
        struct place *place = &places[index];
        unsigned char is_resident;
        if (place->address && mincore((void *)((uintptr_t)place->address & -4096), 1, &is_resident)) place->address = NULL;
        if (place->address || !are_loaded[index]) continue;
        uint8_t *address = (uint8_t *)(bases[index] + place->offset);
        make_writable(address);
        place->original = place_at(address) ? place_at(address)->original : *address;
        place->address = address;
    }
    update_points();
    unlock();
}

static int is_at(const uint8_t *here, unsigned kind, int hold) {
    for (struct place *place = places; place->build_id; place++)
        if (place->address == here && place->kind == kind && place->hold == hold) return 1;
    return 0;
}

static void arrive(uint8_t *here, const greg_t *registers) {
    if (!has_entered && is_at(here, ENTRANCE, 0)) {
        has_entered = 1;
        wait_for_turn(NULL);
    }
    if (counted_hold != awaited) counted_hold = awaited, visits = 0;
    struct hold *hold = &holds[awaited];
    if (is_at(here, HOLD, awaited) && answers_to(name, hold->thread) && ++visits >= hold->visit) {
        has_entered = 1;
        listed = hold->then;
        awaited++;
        update_points();
        if (!holds[awaited].thread) tell_script("held\n");
        struct old_value old = read_operand(hold->split, registers);
        wait_for_turn(hold);
        put_back(&old);
    } else if (is_at(here, OTHER_SIDE, awaited - 1)) {
        hold[-1].has_met = 1;
    }
}

static void on_trap(int signal, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    uint8_t *here = (uint8_t *)registers[REG_RIP] - 1;
    int error = errno;
    (void)info;
    if (stepping_over) {
        registers[REG_EFL] &= ~TRAP_FLAG;
        stepping_over = NULL;
        lock();
        update_points();
        unlock();
    } else if (here == (uint8_t *)_r_debug.r_brk) {
        // The loader calls this empty function whenever libraries come or go.
        if (_r_debug.r_state == RT_CONSISTENT) find_places();
        registers[REG_RIP] = *(greg_t *)registers[REG_RSP];
        registers[REG_RSP] += 8;
    } else if (place_at(here)) {
        lock();
        arrive(here, registers);
        *here = place_at(here)->original;
        unlock();
        stepping_over = here;
        registers[REG_RIP] -= 1;
        registers[REG_EFL] |= TRAP_FLAG;
    } else {
        __sigaction(signal, &(struct sigaction){.sa_handler = SIG_DFL}, NULL);
        raise(signal);
    }
    errno = error;
}

// ---------------------------------------------------------------- The process

struct start { void *(*function)(void *), *argument; char name[sizeof name]; };

static void *start_thread(void *data) {
    struct start start = *(struct start *)data;
    free(data);
    strcpy(name, start.name);
    return start.function(start.argument);
}

static int (*create_thread)(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);

// Nothing is watched in a process until it starts a thread.
int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*function)(void *), void *argument) {
    if (!has_begun++) {
        create_thread = dlsym(RTLD_NEXT, "pthread_create");
        catch_traps(on_trap);
        find_places();
        make_writable((uint8_t *)_r_debug.r_brk);
        *(uint8_t *)_r_debug.r_brk = BREAKPOINT;
    }
    struct start *start = malloc(sizeof *start);
    if (!start) return EAGAIN;
    *start = (struct start){function, argument, ""};
    snprintf(start->name, sizeof start->name, "%.50s.%d", name, ++births);
    return create_thread(thread, attributes, start_thread, start);
}

static void count_fork(void) { births++; }

static void be_main_of_child(void) {
    strcpy(name, "main");
    births = waiter_count = turn = has_entered = 0;
    unlock();
}

// It runs after all other exit handlers, so that a held thread meets what those have freed.
static void let_all_finish(int status, void *unused) {
    (void)unused;
    if (status || !waiter_count) return;
    is_exiting = 1;
    for (double give_up = now_ms() + PATIENCE_MS; now_ms() < give_up && (waiter_count || is_at_work(turn, 0));) pause_briefly();
}

// The script would not hear of a child's crash otherwise.
static void on_crash(int signal) {
    tell_script("crashed\n");
    raise(signal);
}

__attribute__((constructor)) static void begin(void) {
    for (const int *fault = (int[]){SIGSEGV, SIGBUS, SIGFPE, SIGABRT, 0}; *fault; fault++) {
        struct sigaction own;
        if (!__sigaction(*fault, NULL, &own) && own.sa_handler == SIG_DFL)
            __sigaction(*fault, &(struct sigaction){.sa_handler = on_crash, .sa_flags = SA_RESETHAND}, NULL);
    }
    pthread_atfork(NULL, count_fork, be_main_of_child);
    on_exit(let_all_finish, NULL);
    if (!holds[0].thread) tell_script("held\n");
}

#ifdef REGISTER_LIBRARY
// A runtime goes on without a word when its table is refused. A mended one may offer it again.
int rocprofiler_register_library_api_table(const char *table, void *import, uint32_t version, void **tables, uint64_t count, void *id) {
    enum { NO_TOOLS = 1, REFUSED = 2 };
    void *library = dlopen(REGISTER_LIBRARY, RTLD_LAZY | RTLD_NOLOAD);
    __typeof__(rocprofiler_register_library_api_table) *offer = library ? dlsym(library, __func__) : NULL;
    int result = offer ? offer(table, import, version, tables, count, id) : NO_TOOLS;
    char line[128];
    snprintf(line, sizeof line, "table %d/%.64s %s\n", getpid(), table, result == REFUSED ? "refused" : "taken");
    tell_script(line);
    return result;
}
#endif
