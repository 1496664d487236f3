// What regtest cannot pass or compare itself, such as a handle, a struct or a double, goes into a
// function of your own that returns an int.
struct session *trace_session(void);
long trace_count(void);
int trace_event(void);

int record_and_look(void) {
    struct session *mine = trace_session();
    trace_event();
    double share = 1.0 / trace_count();
    return mine == trace_session() && share <= 1.0 ? 0 : 1;
}
