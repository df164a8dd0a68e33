"""Which weights a job serves."""

import msgspec


class FileStamp(msgspec.Struct, frozen=True):
    """Tells whether the files that a rank loaded have changed since."""

    samples: str  # a digest of their names, sizes and some of their bytes
    times: str  # and one of when they were last written
    supervisor: str  # under which the times were read: a replaced node may have its own copy of the files

    def matches(self, earlier: "FileStamp") -> bool:
        return self.samples == earlier.samples and (
            self.times == earlier.times or self.supervisor != earlier.supervisor
        )
