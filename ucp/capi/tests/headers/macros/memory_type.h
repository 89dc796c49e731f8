/* Each kind's name. */
extern const char *ucs_memory_type_names[];

#define UCS_SYS_DEVICE_ID_UNKNOWN UINT8_MAX
