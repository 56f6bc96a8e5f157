# Sourced after cross.sh. `use_wine` sets up a Windows Python under Wine, in $WINDOWS_PYTHON.

WINDOWS_PYTHON=$TOOLS/python

use_wine() {
    need wine "Debian's wine and wine64" \
        x86_64-w64-mingw32-gcc "Debian's gcc-mingw-w64-x86-64-win32"
    conda_prefix "$WINDOWS_PYTHON" --platform win-64 python=3.12 pip
    # micromamba lays out pure Python packages as it would on Linux.
    if [ -d "$WINDOWS_PYTHON/lib" ]; then
        cp -r "$WINDOWS_PYTHON"/lib/python3.12/site-packages/* "$WINDOWS_PYTHON/Lib/site-packages"
        rm -r "${WINDOWS_PYTHON:?}/lib"
    fi
    # Wine's symlink() succeeds and makes nothing, where Windows refuses an ordinary user. And it
    # has no CopyFile2, without which Python copies files by itself.
    cat >"$WINDOWS_PYTHON/Lib/site-packages/sitecustomize.py" <<'END'
import _winapi, os
def symlink(*arguments, **options):
    raise OSError(22, "A required privilege is not held by the client", None, 1314)
os.symlink = symlink
del _winapi.CopyFile2
END

    local root=Z:$WINDOWS_PYTHON
    export WINEPREFIX=$TOOLS/wine WINEARCH=win64 WINEDEBUG=-all LANG=C.UTF-8
    export WINEPATH="$root;$root/Library/bin;$root/Scripts"
    # numpy crashes on Wine's own C runtime, and Python's `platform` on its WMI.
    export WINEDLLOVERRIDES='mscoree,mshtml,wbemprox,winedbg.exe=;ucrtbase=n,b'
    # The models of the Linux tests, and a time-out that fits a Windows socket.
    export HF_HOME=Z:${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface} HF_HUB_ETAG_TIMEOUT=60

    # Rust's standard library imports a function that Wine 8 lacks.
    local library=$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll
    if [ ! -e "$library" ]; then
        wine wineboot --init
        wine winecfg -v win10
        x86_64-w64-mingw32-gcc -shared -o "$library" -x c - <<'END'
#include <windows.h>
BOOLEAN NTAPI SystemFunction036(PVOID buffer, ULONG length);
__declspec(dllexport) BOOL WINAPI ProcessPrng(PBYTE buffer, SIZE_T length) {
    return SystemFunction036(buffer, length);
}
END
    fi
}

# Under Wine, Python cannot start on streams that are files or sockets, so it gets pipes.
windows_python() {
    : | wine "$WINDOWS_PYTHON/python.exe" "$@" 2>&1 | cat
}
