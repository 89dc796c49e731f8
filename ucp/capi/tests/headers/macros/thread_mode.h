/* Each mode's name. */
extern const char *ucs_thread_mode_names[];
