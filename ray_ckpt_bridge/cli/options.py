"""The arguments and options that several commands share."""

from typing import Annotated

import typer

Run = Annotated[
    str,
    typer.Argument(
        metavar="RUN", help="<storage_path>/<run name> as an s3:// URI or a path, or one checkpoint's folder."
    ),
]
Step = Annotated[int | None, typer.Option("--step", metavar="N", help="The checkpoint of this step.")]
Best = Annotated[bool, typer.Option("--best", help="The checkpoint that `ls` marks as best.")]
Export = Annotated[str | None, typer.Option("--export", metavar="NAME", help="The newest export of this name.")]
Quick = Annotated[bool, typer.Option("--quick", help="Check sizes only, and read no file.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Carry out the plan.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Endpoint = Annotated[str | None, typer.Option("--endpoint-url", metavar="URL", help="The S3 endpoint, if not AWS.")]
Profile = Annotated[str | None, typer.Option("--profile", metavar="NAME", help="A profile in the AWS config files.")]
Stage = Annotated[
    int | None, typer.Option("--stage", metavar="N", min=0, help="Look within this train() call, counted from 0.")
]
Kept = Annotated[str | None, typer.Option("--kept", metavar="NAME", help="The checkpoint that is kept as NAME.")]
Force = Annotated[bool, typer.Option("--force", help="Go ahead although a job seems to be running.")]
QuickCopy = Annotated[bool, typer.Option("--quick", help="Check the copy's sizes only, and do not read it back.")]
