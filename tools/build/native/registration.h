// Stands in for the header of this name that the Hub builder generates.
#pragma once

#include <Python.h>

// Each macro passes its name through a second one, so that TORCH_EXTENSION_NAME is expanded first.
#define STABLE_TORCH_LIBRARY_EXPAND(name, library) STABLE_TORCH_LIBRARY(name, library)
#define STABLE_TORCH_LIBRARY_IMPL_EXPAND(name, key, library) STABLE_TORCH_LIBRARY_IMPL(name, key, library)
#define REGISTER_EXTENSION(name) DEFINE_EMPTY_PYTHON_MODULE(name)

#define DEFINE_EMPTY_PYTHON_MODULE(name)       \
  PyMODINIT_FUNC PyInit_##name() {             \
    static PyModuleDef definition = {};        \
    definition.m_base = PyModuleDef_HEAD_INIT; \
    definition.m_name = #name;                 \
    return PyModule_Create(&definition);       \
  }
