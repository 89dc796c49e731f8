/* The values of options that are lists, for the headers of an installed UCX. */
#define UCS_CONFIG_ARRAY_FIELD(type, name) struct { type *name; unsigned count, truncated; }
#define UCS_CONFIG_STRING_ARRAY_FIELD(name) UCS_CONFIG_ARRAY_FIELD(char *, name)
typedef UCS_CONFIG_STRING_ARRAY_FIELD(names) ucs_config_names_array_t;
typedef struct {
    ucs_config_names_array_t array;
    ucs_config_allow_list_mode_t mode;
} ucs_config_allow_list_t;
