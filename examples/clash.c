// Two libraries that clash: both export `table_version`, and the new one breaks on the old one's.
// Build it twice, with -DVERSION=1 and -DVERSION=2.
int table_version(void) { return VERSION; }

#if VERSION == 2
int new_init(void) { return table_version() != VERSION; }
#endif
