// Libraries that link to these must load. No test needs them to work.
constexpr int NOT_SUPPORTED = 801;

#define UNSUPPORTED(name) \
  extern "C" int name() { return NOT_SUPPORTED; }

UNSUPPORTED(cuGetProcAddress_v2)
UNSUPPORTED(cuMemExportToShareableHandle)
UNSUPPORTED(cuMemImportFromShareableHandle)
UNSUPPORTED(cuTensorMapEncodeIm2col)
UNSUPPORTED(cuTensorMapEncodeTiled)
