// The module's entry. Each file in bindings/ registers its own ops.
#include "bindings/library.h"
#include "registration.h"

#define LTX_QUOTE(text) #text
#define LTX_EXPAND_AND_QUOTE(macro) LTX_QUOTE(macro)

const char ltx::bindings::kOpNamespace[] = LTX_EXPAND_AND_QUOTE(TORCH_EXTENSION_NAME);

REGISTER_EXTENSION(TORCH_EXTENSION_NAME)
