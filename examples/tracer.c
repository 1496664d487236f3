// A tracing library with a start-up race: two threads can each open a session, and one's events are lost.
// With -DFIXED, only one thread opens it.
#include <pthread.h>
#include <stdlib.h>

struct session {
    _Atomic long events;
};

static struct session *session;

static void open_session(void) { session = calloc(1, sizeof *session); }

struct session *trace_session(void) {
#ifdef FIXED
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_session);
#else
    if (!session) open_session();
#endif
    return session;
}

int trace_event(void) {
    trace_session()->events++;
    return 0;
}

long trace_count(void) { return trace_session()->events; }
