#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <linux/futex.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

#define COUNT(array) (int)(sizeof(array) / sizeof *(array))

enum { FAULT = 1, NOT_TESTED = 2, NO_REGISTER = -1, BREAKPOINT = 0xcc, TRAP_FLAG = 0x100, MOST_THREADS = 1024 };

static void quit(int status, const char *what, const char *detail) {
    fprintf(stderr, "%s%s\n", what, detail);
    syscall(SYS_exit_group, status);
}

static void pause_briefly(void) { nanosleep(&(struct timespec){.tv_nsec = 200000}, NULL); }

static double now_ms(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e3 + time.tv_nsec / 1e6;
}

// ---------------------------------------------------------------- Builds

struct search { const char *build_id; uintptr_t base; };

// A build is known by the linker's id, or for want of one by a hash of its code.
static int is_build(struct dl_phdr_info *info, size_t size, void *data) {
    struct search *search = data;
    int is_hash = !strncmp(search->build_id, "code-", 5);
    char text[256] = "";
    uint64_t code = 0;
    for (const ElfW(Phdr) *part = info->dlpi_phdr; size && part < info->dlpi_phdr + info->dlpi_phnum; part++) {
        const uint8_t *at = (const uint8_t *)(info->dlpi_addr + part->p_vaddr), *end = at + part->p_filesz;
        if (is_hash && part->p_type == PT_LOAD && part->p_flags & PF_X) {
            uint64_t hash = 0xcbf29ce484222325;
            while (at < end) hash = (hash ^ *at++) * 0x100000001b3;
            code ^= hash;
        }
        while (part->p_type == PT_NOTE && at < end) {
            const ElfW(Nhdr) *note = (const void *)at;
            const uint8_t *bytes = at + sizeof *note + (note->n_namesz + 3) / 4 * 4;
            if (note->n_type == NT_GNU_BUILD_ID && !strcmp((const char *)(note + 1), "GNU"))
                for (unsigned i = 0; i < note->n_descsz && i < 127; i++) sprintf(text + 2 * i, "%02x", bytes[i]);
            at = bytes + (note->n_descsz + 3) / 4 * 4;
        }
    }
    if (is_hash) sprintf(text, "code-%016llx", (unsigned long long)code);
    search->base = info->dlpi_addr;
    return !strcmp(text, search->build_id);
}

// Says whether that build is loaded, and where.
static int find_build(const char *build_id, uintptr_t *base) {
    struct search search = {build_id, 0};
    int is_loaded = dl_iterate_phdr(is_build, &search);
    *base = search.base;
    return is_loaded;
}

// ---------------------------------------------------------------- Threads

// What the kernel says of a thread. Nothing here allocates, since a held thread may be in an allocator.
struct state { int is_running, is_asleep, has_time_limit, is_blocked; uint8_t *resumes_at; };

static int read_about(int tid, const char *topic, char line[static 256]) {
    char path[64];
    sprintf(path, "/proc/self/task/%d/%s", tid, topic);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return 0;
    ssize_t length = read(file, line, 255);
    close(file);
    line[length > 0 ? length : 0] = 0;
    return length > 0;
}

static struct state state_of(int tid) {
    char line[256], stat[256];
    if (!read_about(tid, "syscall", line) || !read_about(tid, "stat", stat) || strstr(stat, ") Z ")) return (struct state){0};
    // A thread that has been woken still shows its call until a core has taken it on.
    if (strstr(stat, ") R ")) return (struct state){.is_running = 1};
    long number;
    unsigned long first, timeout, pc;
    if (sscanf(line, "%ld %lx %*x %*x %lx %*x %*x %*x %lx", &number, &first, &timeout, &pc) != 4)
        return (struct state){.is_running = 1};
    return (struct state){
        .is_asleep = number == SYS_nanosleep || number == SYS_clock_nanosleep || number == SYS_restart_syscall ||
                     ((number == SYS_select || number == SYS_pselect6) && !first),
        .has_time_limit = number == SYS_futex && timeout,
        .is_blocked = number == SYS_futex && !timeout,
        .resumes_at = (uint8_t *)pc,
    };
}

static int list_threads(int tids[static MOST_THREADS]) {
    _Alignas(struct dirent64) char entries[1024];
    int count = 0, folder = open("/proc/self/task", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    for (long length; (length = syscall(SYS_getdents64, folder, entries, sizeof entries)) > 0;)
        for (char *entry = entries; entry < entries + length; entry += ((struct dirent64 *)entry)->d_reclen)
            if (count < MOST_THREADS && (tids[count] = atoi(((struct dirent64 *)entry)->d_name))) count++;
    close(folder);
    return count;
}

// ---------------------------------------------------------------- Traps

// The kernel kills a thread that meets a breakpoint with SIGTRAP blocked, and a library's helpers
// often block every signal. So these stand in for libc's, and leave SIGTRAP alone.
int __sigaction(int, const struct sigaction *, struct sigaction *);

int sigprocmask(int how, const sigset_t *set, sigset_t *old) {
    sigset_t kept;
    if (set) kept = *set, sigdelset(&kept, SIGTRAP);
    return syscall(SYS_rt_sigprocmask, how, set ? &kept : NULL, old, _NSIG / 8);
}

int pthread_sigmask(int how, const sigset_t *set, sigset_t *old) { return sigprocmask(how, set, old) ? errno : 0; }

int sigaction(int signal, const struct sigaction *action, struct sigaction *old) {
    struct sigaction kept;
    if (action) kept = *action, sigdelset(&kept.sa_mask, SIGTRAP);
    return __sigaction(signal, action && signal != SIGTRAP ? &kept : NULL, old);
}

static void catch_traps(void (*handler)(int, siginfo_t *, void *)) {
    __sigaction(SIGTRAP, &(struct sigaction){.sa_sigaction = handler, .sa_flags = SA_SIGINFO | SA_RESTART | SA_NODEFER}, NULL);
}

static void make_writable(uint8_t *code) {
    if (mprotect((void *)((uintptr_t)code & -4096), 4096, PROT_READ | PROT_WRITE | PROT_EXEC))
        quit(NOT_TESTED, "cannot set a breakpoint", "");
}

// The memory that an instruction changes, where a thread is parked between its read and its write.
struct operand { int bytes, base, index, scale; intptr_t displacement; };
struct old_value { uint8_t *data, bytes[8]; int length; };

static struct old_value read_operand(struct operand operand, const greg_t *registers) {
    struct old_value old = {(uint8_t *)operand.displacement, {0}, operand.bytes};
    if (operand.base != NO_REGISTER) old.data += registers[operand.base];
    if (operand.index != NO_REGISTER) old.data += registers[operand.index] * operand.scale;
    if (old.length) memcpy(old.bytes, old.data, old.length);
    return old;
}

// The instruction then ends as if it had read the value before it was held.
static void put_back(const struct old_value *old) {
    if (old->length) memcpy(old->data, old->bytes, old->length);
}
