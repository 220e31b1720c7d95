from ..run.manifest import (
    FORMAT,
    Manifest,
    checksum,
    discard,
    find_damage,
    publish,
    read_manifest,
    sync,
    write_manifest,
)
