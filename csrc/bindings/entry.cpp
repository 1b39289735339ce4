// Gives a backend's module its name, so that all instruction sets can share one compiled module.cpp.
#include <Python.h>

namespace sparsepool {
int fill_module(PyObject* module) noexcept;
}

PyMODINIT_FUNC SPARSEPOOL_ENTRY() {
  static PyModuleDef_Slot slots[] = {{Py_mod_exec, reinterpret_cast<void*>(sparsepool::fill_module)}, {}};
  static PyModuleDef definition{PyModuleDef_HEAD_INIT, "kernels", nullptr, 0, nullptr, slots};
  return PyModuleDef_Init(&definition);
}
