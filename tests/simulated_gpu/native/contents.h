/* What little the simulated devices store. */
#pragma once

#include <stddef.h>

/* Either side may be on the host or on a device. */
void copy_bytes(void *to, const void *from, size_t size);
/* Call this for work that could have written anywhere on a device. */
void forget_contents(void);
